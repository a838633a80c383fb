# train config=caption_similarity dataset.root=CXC
# Fine-tunes MiniLM to order pairs of captions as people did by their similarity, on Crisscrossed Captions.
defaults:
  - task: embedding

dataset:
  root: ???
  train: val.csv      # The set has no training split.
  test: test.csv
  val_fraction: 0.15  # An image's captions are chained by their pairs, so each image stays in one split.
training:
  early_stop: {patience: 2, metric: spearman}
