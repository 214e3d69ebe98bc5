"""Integrate a hierarchical model's effects out, so that only a few hyperparameters are left.

``conditional`` finds the effects' peak. ``marginal`` weights draws round it, and ``plate`` reuses one set of draws for
every population. ``nesting`` chooses between the two, and hands the result to importance sampling.
"""
