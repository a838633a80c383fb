defaults:
  - metrics: f1
dataset: {_target_: workloads.parts.ManyClasses, rows: 1000000}
model: {_target_: torch.nn.Linear, in_features: 8, out_features: 25000}
callbacks:
  memory: {_target_: workloads.parts.PeakMemory}
training: {device: cpu, batch_size: 512, max_updates: 1}
