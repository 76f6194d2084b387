"""MLflow as a view of the run folders. The folders are the truth, so any sync can be repeated."""
