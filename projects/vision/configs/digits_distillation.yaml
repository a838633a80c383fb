# train config=digits_distillation
# A tiny MLP learns the UCI digits from a convnet that is included. update_rule.teacher takes any finished run.
defaults:
  - dataset: digits
  - model: mlp
  - update_rule: distillation
  - optimizer: adamw
  - scheduler: warmup_cosine

model:
  hidden: [32]
update_rule:
  teacher: vision/digits_teacher
losses:
  cross_entropy: {weight: 0.1}
  distillation: {weight: 0.9, temperature: 4}
optimizer:
  lr: 2e-2
scheduler:
  warmup_updates: 20
training:
  batch_size: 64
  max_epochs: 60
  log_interval: 200
  evaluation_interval: 400
