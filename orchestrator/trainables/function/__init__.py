"""A training function of the user, which reports its own epochs."""
