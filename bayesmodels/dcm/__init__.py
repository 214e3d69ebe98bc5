"""Dynamic causal models for fMRI."""
