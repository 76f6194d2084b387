name: char_rnn
seed: 1111
output_dir: /project/outputs
launcher: local
reload: null
eval_only: false
vars: {}
data:
  name: text
  path: /project/words.txt
  download: true
  limit: null
  val_fraction: 0.1
  split_seed: 0
  unit: char
  window: 8
  val_path: null
  test_path: null
  test_fraction: 0.0
  pattern: '*'
  encoding: null
  vocabulary_path: null
  min_count: 1
  max_vocabulary: null
model:
  layers:
  - type: embedding
    nop: 2
  - type: lstm
    nop: 2
  - type: dropout
    ratio: 0.1
  - type: fc
    nop: auto
task:
  name: language_model
  reset_every: 16
  prompt: ''
  sample_length: 500
  temperature: 0.8
optim:
  name: adamw
  lr: 0.008
  momentum: 0.9
  weight_decay: 0.1
  groups: []
  beta2: 0.999
  eps: 1.0e-08
schedule:
  name: cosine
  warmup_epochs: 0.2
  final: 0.0
train:
  epochs: 2
  batch_size: 2
  eval_batch_size: 32
  clip_norm: 1.0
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
    trials: 12
    space:
      optim.lr: tag(log, interval(1e-3, 2e-2))
      optim.weight_decay: tag(log, interval(1e-3, 0.3))
      train.batch_size: choice(16, 32, 64)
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
