"""What can train a run: one module for each `trial.kind.Kind`. `trial.worker` chooses."""
