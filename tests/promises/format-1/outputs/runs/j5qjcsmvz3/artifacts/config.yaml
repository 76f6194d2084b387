name: table
seed: 1111
output_dir: /project/outputs
launcher: local
reload: null
eval_only: false
vars: {}
data:
  name: table
  path: /project/rows.csv
  download: true
  limit: null
  val_fraction: 0.1
  split_seed: 0
  test_path: null
  label: price
  task: auto
  numeric: []
  categorical: []
  ignore: []
  max_categories: 100
  missing:
  - NA
  - N/A
  - '#N/A'
  - NaN
  - 'NULL'
  - '?'
  decimal: null
  match_case: false
model:
  layers:
  - type: fc
    nop: auto
task:
  name: auto
  loss: null
  metrics: {}
optim:
  name: adamw
  lr: 0.003
  momentum: 0.9
  weight_decay: 0.01
  groups: []
  beta2: 0.999
  eps: 1.0e-08
schedule:
  name: cosine
  warmup_epochs: 0.0
  final: 0.0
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
  suggested:
    search: tpe
    scheduler: asha
    trials: 24
    space:
      optim.lr: tag(log, interval(3e-4, 3e-2))
      optim.weight_decay: tag(log, interval(1e-4, 1))
      model.layers.0.nop: choice(64, 128, 256, 512)
      model.layers.2.ratio: interval(0, 0.5)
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
