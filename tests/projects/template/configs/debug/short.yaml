# @package _global_
defaults:
  - default

training:
  max_updates: 3
