# One process on XLA's devices, such as a TPU host's
_target_: framework.distributed.XLA
spmd: false    # Split each micro-batch's samples over all devices.
debug: false   # Explain each compilation (PT_XLA_DEBUG).
