ema:
  _target_: framework.training.EMA
  decay: ???
