# Actors on a Ray cluster
_target_: framework.launchers.Ray
workers: null        # null: one for each GPU of the cluster, else one.
address: null        # auto or host:port. null: RAY_ADDRESS, else a cluster of its own on this machine.
cpus_per_worker: 1
gpus_per_worker: null   # 1 waits for GPUs, on a cluster that scales on demand. null: 1 if the cluster has any now.
strategy: PACK       # Of the placement group: PACK, SPREAD, STRICT_PACK or STRICT_SPREAD.
max_restarts: 3      # After lost actors.
