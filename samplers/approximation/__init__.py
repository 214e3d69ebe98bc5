"""What the approximate methods share: peaks, free energies, and the optimisers of variational Bayes."""
