"""One model on several Ray actors, with DistributedDataParallel."""
