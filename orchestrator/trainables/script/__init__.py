"""The parts of `trial.kinds.command`: a process tree, its output, and what it reports."""
