"""A sweep at work: which trials to create, prune, evolve and keep."""
