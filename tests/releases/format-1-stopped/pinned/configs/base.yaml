dataset: {_target_: pinned.parts.Points}
model: {_target_: pinned.parts.Net}
optimizer: {_target_: torch.optim.AdamW, lr: 0.05}
parameter_groups: {no_decay: true, lr: {head: 0.02}}
callbacks: {watcher: {_target_: pinned.parts.Watcher}}
loggers: {tensorboard: null}
training: {batch_size: 6, micro_batch_size: 4, max_updates: 14, log_interval: 4, device: cpu, clip_norm: 1.0}
env: {data_dir: data}
