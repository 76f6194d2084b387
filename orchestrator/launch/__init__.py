"""Runs a plan's jobs: as Ray Tune trials, or one after another in this process."""
