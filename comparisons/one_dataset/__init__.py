"""Comparisons on one data set: of methods (``posteriors``), of models (``models``) and of priors (``sensitivity``)."""
