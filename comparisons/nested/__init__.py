"""Nested models, scored from one Gaussian fit without refitting.

``beliefs`` makes a fit two Gaussians, ``algebra`` swaps its prior, and ``reduction`` labels the answer.
"""
