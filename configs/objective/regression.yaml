# @package _global_
# One or several numbers a sample; with RMSE, MAE and R2 in their own units
losses:
  cross_entropy: null
  regression: {_target_: framework.losses.Regression}   # kind: mse, l1 or huber
metrics:
  accuracy: null
  rmse: {_target_: framework.metrics.RMSE}
  mae: {_target_: framework.metrics.MAE}
  r2: {_target_: framework.metrics.R2}
