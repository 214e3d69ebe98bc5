"""Write the model in PyMC. Get its posterior by every route, its evidence, and the group's verdict."""

import lazy_loader

# The names are in __init__.pyi. Each loads on first use, because PyMC takes seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
