# @package _global_
defaults:
  - _self_
  - dataset: digits
  - model: dense
  - callbacks: default
  - logger: null
  - training: default
  - paths: default
  - hydra: default
  - experiment: null
  - optional local: default
  - debug: null

task_name: train
tags: [dev]
seed: 0
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.001}
