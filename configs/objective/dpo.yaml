# @package _global_
# Direct preference optimisation: prefer each pair's chosen reply more than the starting model did
update_rule: {_target_: framework.rules.DPO}
losses:
  cross_entropy: null
  dpo: {_target_: framework.losses.DPOLoss, beta: 0.1}
metrics:
  accuracy: null
callbacks:
  reference_cache: {_target_: framework.training.ReferenceCache}
