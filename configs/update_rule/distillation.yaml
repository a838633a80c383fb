# @package _global_
# The model also learns from a frozen teacher's scores
update_rule:
  _target_: framework.rules.Distillation
  teacher: ???
losses:
  distillation: {_target_: framework.losses.DistillationLoss}
