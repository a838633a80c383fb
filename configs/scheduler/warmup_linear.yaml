# Linear warm-up, then linear decay to the end of the run
_target_: framework.optim.WarmupDecay
decay: linear
warmup_updates: auto   # A tenth of the run, and at most 100.
