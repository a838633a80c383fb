# @package _global_
# Each image must find its text, and each text its image; with recall at 1, 5 and 10
losses:
  cross_entropy: null
  contrastive: {_target_: framework.losses.Contrastive}
metrics:
  accuracy: null
  recall: {_target_: framework.metrics.RecallAtK}
