"""Numerical tools on bare arrays, which know nothing of models."""
