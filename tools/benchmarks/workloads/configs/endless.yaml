# A small model that trains until it is stopped, for recovery time.
dataset: digits
model: mlp
callbacks: {clock: {_target_: workloads.parts.UpdateClock}}
training: {max_updates: 1000000, checkpoint_interval: null, device: cpu}
