"""Run folders, sweep folders and checkpoints: the truth, of which MLflow is a view."""
