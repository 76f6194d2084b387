"""Search methods on stored learning curves."""
