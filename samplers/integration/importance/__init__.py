"""Adaptive importance sampling, for few parameters or few hyperparameters. It needs no gradient, and few calls.

``sampler`` is the method. ``mixture`` holds its proposals, ``pool`` its draws, and ``lookout`` its search for peaks.
"""
