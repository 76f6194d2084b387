"""Tasks, optimisers, schedules and the engines that run an epoch. No Ray, MLflow or Hydra."""
