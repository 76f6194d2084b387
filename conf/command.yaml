# The primary config when the trial is a command. It has no data, model or optimiser of its own.
name: command
seed: 1111
output_dir: outputs
launcher: ray
vars: {}

command: null
params: {}

trial:
  metrics: {}
  resume_with: []

objective:
  metric: neg_loss
  mode: auto

tracking:
  uri: null
  experiment: orchestrator

sweep:
  space: {}
