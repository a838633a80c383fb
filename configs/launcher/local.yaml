# This machine, or the processes that torchrun, srun or mpirun started
_target_: framework.launchers.Local
nproc_per_node: null   # null: one worker a visible GPU, else one.
