# A constant rate, after an optional warm-up
_target_: framework.optim.WarmupDecay
decay: none
warmup_updates: 0
