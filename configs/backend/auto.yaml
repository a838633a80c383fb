# single for one worker, ddp for more
_target_: framework.distributed.auto
