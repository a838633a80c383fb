# Updates alone, for the time that each engine takes.
dataset: digits
model: {_target_: workloads.parts.Wide, width: 64, depth: 4}
callbacks: {clock: {_target_: workloads.parts.MeanUpdate}}
loggers: {tensorboard: null}
training: {batch_size: 64, max_updates: 100, evaluation_interval: 1000000, device: cpu}
