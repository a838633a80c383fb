# @package _global_
# Several people's answers: soft targets, and the official VQA accuracy
losses:
  cross_entropy: null
  binary_cross_entropy: {_target_: framework.losses.BinaryCrossEntropy}
metrics:
  accuracy: null
  vqa_accuracy: {_target_: framework.metrics.VQAAccuracy}
