# Linear warm-up, then cosine decay to the end of the run
_target_: framework.optim.WarmupDecay
decay: cosine
warmup_updates: 100
