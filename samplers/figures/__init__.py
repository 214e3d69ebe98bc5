"""What all figures share, and the figure of marginal posteriors.

These take arrays and labels, never a result. Import them where they are used, since Matplotlib is slow to load.
"""
