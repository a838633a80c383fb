# @package _global_
# As contrastive, with SigLIP's loss: a sigmoid for each pair of an image and a text
losses:
  cross_entropy: null
  siglip: {_target_: framework.losses.SigLIP}
metrics:
  accuracy: null
  recall: {_target_: framework.metrics.RecallAtK}
