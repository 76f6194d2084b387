"""The user's own Python, named by `_target_`: keeping a copy, trusting it and calling it."""
