name: digits
seed: 1111
output_dir: /project/outputs
launcher: local
reload: null
eval_only: false
vars: {}
data:
  name: digits
  path: null
  download: true
  limit: 40
  val_fraction: 0.1
  split_seed: 0
  standardise: true
  augment:
    flip: false
    crop: 0
    cutout: 0
model:
  layers:
  - type: flatten
  - type: fc
    nop: 2
  - type: relu
  - type: fc
    nop: auto
task:
  name: classification
  loss: null
  metrics: {}
  label_smoothing: 0.0
optim:
  name: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0
  groups: []
  nesterov: false
schedule:
  name: constant
  warmup_epochs: 0.0
train:
  epochs: 2
  batch_size: 64
  eval_batch_size: 256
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
  search: grid
  scheduler: none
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
