"""A task turns a model and a batch into a loss, and a split into metrics."""
