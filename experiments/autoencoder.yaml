# @package _global_
defaults:
  - override /model: autoencoder
  - override /task: reconstruction
  - override /optim: adamw
  - override /schedule: cosine

name: autoencoder
train:
  epochs: 30
  batch_size: 32
