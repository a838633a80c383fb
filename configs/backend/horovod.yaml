# A whole model on each rank, with Horovod's collectives
_target_: framework.distributed.Horovod
