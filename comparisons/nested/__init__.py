"""Nested models, scored from one Gaussian fit without refitting.

``gaussians`` makes a fit two Gaussians, ``algebra`` swaps its prior, and ``reduction`` labels the answer.
"""
