name: waves
data:
  _target_: waves.Waves
  folder: recordings/train
  noise: 0.3
  val: {folder: recordings/val, noise: 0}
  workers: 2
train: {epochs: 3}
