"""Results in, verdicts out: posteriors, models, studies, groups, reduction and averaging."""
