# @package _global_
# Any number of labels a sample: a sigmoid for each, and F1
losses:
  cross_entropy: null
  binary_cross_entropy: {_target_: framework.losses.BinaryCrossEntropy}
metrics:
  accuracy: null
  f1: {_target_: torchmetrics.F1Score, task: multilabel, average: macro}
