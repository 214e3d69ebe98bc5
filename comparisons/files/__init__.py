"""Results on disk: the saved format, the tag of each class in it, and writing that never leaves half a file."""
