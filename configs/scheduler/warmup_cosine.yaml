# Linear warm-up, then cosine decay to the end of the run
_target_: framework.optim.WarmupDecay
decay: cosine
warmup_updates: auto   # A tenth of the run, and at most 100.
