"""Invertible layers that carry a standard normal towards a posterior. They see arrays, and no model."""
