name: ctr
seed: 1111
output_dir: /project/outputs
launcher: local
reload: null
eval_only: false
vars: {}
data:
  name: clicks
  path: /project/clicks.csv
  download: true
  limit: null
  val_fraction: 0.1
  split_seed: 0
  format: auto
  header: null
  columns: null
  label: null
  counts: []
  floats: []
  ignore: null
  test_path: null
model:
  layers:
  - type: slot_linear
    lr: 0.05
    damping: 4.0
  - type: sigmoid
task:
  name: click
optim:
  name: adamw
  lr: 0.001
  momentum: 0.9
  weight_decay: 0.0
  groups: []
  beta2: 0.999
  eps: 1.0e-08
schedule:
  name: constant
  warmup_epochs: 0.0
train:
  epochs: 2
  batch_size: 128
  eval_batch_size: 4096
  clip_norm: null
  patience: null
  precision: auto
  compile: false
  freeze: []
  reinit: []
  accumulate: 1
  ema: null
  log_every: null
engine:
  name: local
trainer: null
objective:
  metric: neg_loss
  mode: auto
checkpoint:
  keep_last: 2
resources:
  cpus: 1.0
  gpus: null
  workers: 1
cluster:
  address: null
  max_restarts: 3
tracking:
  uri: null
  experiment: orchestrator
sweep:
  space: {}
  suggested: null
  search: null
  scheduler: null
  trials: null
  max_minutes: null
  target: null
  seed: 0
  seeds: 1
  confirm: 0
  confirm_seeds: 3
  max_concurrent: null
  skip_invalid: false
  fuse: auto
  max_disk_gb: 10.0
  keep_top: 5
  asha:
    grace_epochs: 1
    reduction: 3
  pbt:
    every: 2
    quantile: 0.25
    resample: 0.25
