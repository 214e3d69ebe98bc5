"""What kind of model a ``Density`` is: its hazards, supports, dependences and conjugate families.

This package and ``engine`` are the only two that use the internals of PyMC and PyTensor.
"""
