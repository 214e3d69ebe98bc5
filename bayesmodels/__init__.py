"""Write the model in PyMC. Get its posterior by every route, its evidence, and the group's verdict."""

from pathlib import Path

import lazy_loader

# In a clone without symlinks, as on Windows, the two folders are found beside this one.
if not Path(__file__).with_name("samplers").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

# The names are in __init__.pyi. Each loads on first use, because PyMC takes seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
