# train config=fuel_economy dataset.root=FUEL
# Predicts a car's miles per gallon on the highway from its make, model, year and engine.
defaults:
  - dataset: table
  - model: tabular
  - objective: regression
  - optimizer: adamw
  - scheduler: warmup_cosine

dataset:
  root: ???
  train: vehicles.csv.gz
  target: hwy
  ignore: [cty]                 # The city's figure would give the highway's away.
  splits: {test: id % 5 == 0}
  val_fraction: 0.05
model:
  table_encoder: {frequency_scale: 1.5}
optimizer:
  lr: 3e-3
  weight_decay: 0.01
scheduler:
  warmup_updates: 200
training:
  batch_size: 256
  max_epochs: 40
  evaluation_interval: 1000
  log_interval: 500
