dataset:
  _target_: framework.data.Splits
  train: {_target_: lab.plain.Points, part: train}
  val: {_target_: lab.plain.Points, part: val}
model: {_target_: lab.plain.Net}
losses:
  cross_entropy: null
  fit: {_target_: torch.nn.CrossEntropyLoss, weight: [1, 0.3, 4], ignore_index: 99}
metrics:
  accuracy: {ignore_index: 99}
optimizer: {_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9}
loggers: null
# Micro-batches of 5, 5, 5 and 2, and a last batch of 2.
training: {batch_size: 17, micro_batch_size: 5, max_epochs: 4, sampling: sequential, log_interval: 1}
