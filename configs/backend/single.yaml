# One worker, no process group
_target_: framework.distributed.Single
