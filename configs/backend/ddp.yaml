# A whole model on each rank
_target_: framework.distributed.DDP
