# Parameters, gradients and optimizer state sharded over the ranks
_target_: framework.distributed.FSDP
shard_modules: []               # Class names or name patterns, such as [Block] or ['layers.*'].
activation_checkpointing: false # Recompute those modules' activations in the backward pass.
