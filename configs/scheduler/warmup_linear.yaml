# Linear warm-up, then linear decay to the end of the run
_target_: framework.optim.WarmupDecay
decay: linear
warmup_updates: 100
