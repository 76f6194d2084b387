defaults:
  - _self_
  - data: digits
  - model: mlp
  - task: classification
  - optim: sgd
  - schedule: constant
  - engine: local

name: run
tags: []
seed: 1111
output_dir: outputs
launcher: ray
reload: null
eval_only: false
vars: {}

train:
  epochs: 10
  steps: null
  eval_every: null
  batch_size: 64
  eval_batch_size: 256
  clip_norm: null
  patience: null
  precision: auto
  graph: auto
  deterministic: true
  trainable: []
  freeze: []
  reinit: []
  accumulate: 1
  ema: null
  log_every: null

objective:
  metric: neg_loss
  mode: auto

checkpoint:
  keep_last: 2
  every: 1
  every_minutes: null

trial:
  max_minutes: null
  isolate: true

resources:
  cpus: null
  gpus: null
  workers: 1

cluster:
  address: null
  max_restarts: 3
  autoscales: false
  wait_minutes: 5

tracking:
  uri: null
  experiment: orchestrator

sweep:
  space: {}
  search: null
  scheduler: null
  trials: null
  seeds: 1
  confirm: 0
  fuse: auto
