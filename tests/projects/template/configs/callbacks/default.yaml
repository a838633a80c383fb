defaults:
  - note
  - ema
  - _self_

ema:
  decay: 0.9
