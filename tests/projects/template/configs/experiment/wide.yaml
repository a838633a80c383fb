# @package _global_
defaults:
  - override /dataset: digits
  - override /model: dense
  - override /callbacks: default
  - override /training: default

tags: [wide]
seed: 7
model:
  hidden: [48]
