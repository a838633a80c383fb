# The micro-batch size is left to Lockstep. A whole batch takes 768 MB.
dataset: {_target_: lab.hungry.Sequences, size: 64}
model: {_target_: lab.hungry.Hungry}
optimizer: {_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9}
callbacks:
  witness: {_target_: lab.faults.Witness}
loggers: null
checkpoint: {background: false}
training: {device: cpu, batch_size: 64, max_updates: 2}
