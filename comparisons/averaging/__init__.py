"""Averages of posteriors: over models (``models``), and over subjects who share their parameters (``parameters``)."""
