"""One model in, one posterior or evidence out: the compiled density, then one method per file."""
