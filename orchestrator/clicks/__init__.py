"""Click models: their logs, sparse layers, task and parameter server."""
