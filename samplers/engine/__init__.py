"""Turn a PyMC model into fast functions of many points, and check them against PyMC's own.

This package and ``recognition`` are the only two that use the internals of PyMC, PyTensor and nutpie.
"""
