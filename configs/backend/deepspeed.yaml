# DeepSpeed's ZeRO; batch size, precision and clipping come from `training`
_target_: framework.distributed.DeepSpeed
stage: 2   # 1 shards the optimizer's state, 2 the gradients too, 3 the parameters too.
