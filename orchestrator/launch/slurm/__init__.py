"""`launcher=slurm`: Ray's head is in the driver, and its other nodes are small Slurm jobs."""
