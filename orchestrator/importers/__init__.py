"""Model files of other tools, read as a spec and weights. Nothing in a file is ever executed."""
