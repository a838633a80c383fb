# Dropout, and augmentation from torch, NumPy and random. 101 samples leave a last batch of one micro-batch.
dataset: {_target_: lab.parts.Points}
model: {_target_: lab.parts.Net}
optimizer: {_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9, weight_decay: 0.01}
callbacks:
  witness: {_target_: lab.faults.Witness}
loggers: {tensorboard: null}
training: {device: cpu, batch_size: 14, micro_batch_size: 4, max_updates: 50, log_interval: 7, evaluation_interval: 20}
