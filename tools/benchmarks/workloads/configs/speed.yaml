# All else is as users get it: logs, TensorBoard, status, checks of the loss, and checkpoints.
dataset: {_target_: workloads.speed_parts.Data, workload: mlp}
model: {_target_: workloads.speed_parts.Model, workload: "${dataset.workload}"}
callbacks:
  timer: {_target_: workloads.speed_parts.Timer, workload: "${dataset.workload}"}
optimizer: {_target_: torch.optim.AdamW}
