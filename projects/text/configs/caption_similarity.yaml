# train config=caption_similarity dataset.root=CXC
# Fine-tunes MiniLM to order pairs of captions as people did by their similarity, on Crisscrossed Captions.
defaults:
  - task: embedding

dataset:
  root: ???
  train: val.csv      # The set has no training split.
  test: test.csv
  val_fraction: 0.15  # An image's captions are chained by their pairs, so each image stays in one split.
optimizer:
  lr: 5e-5
training:
  max_epochs: 2
  evaluation_interval: 44
  early_stop: {patience: 4, metric: spearman}
