"""Every subject under every model: the data, the workers, the checkpoint, and what is kept of each fit.

``fits`` hands those fits on to the analyses of parameters, and ``recovery`` runs a study on simulated subjects.
"""
