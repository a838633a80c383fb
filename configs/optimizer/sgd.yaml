# SGD with momentum
_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
