# @package _global_
# train task=embedding dataset.train=text_pairs.csv
# Fine-tunes a sentence encoder on pairs of texts that match, with or without hard negatives, or on pairs with a score.
defaults:
  - scheduler: warmup_linear

dataset:
  _target_: framework.data.TextPairs
  train: ???
model:
  _target_: framework.models.TextEmbedder
  name: sentence-transformers/all-MiniLM-L6-v2
losses:
  cross_entropy: null
  embedding: {_target_: framework.losses.EmbeddingLoss}
metrics:
  accuracy: null
  # Scored pairs report the first, and all others the rest.
  spearman: {_target_: framework.metrics.PairSpearman}
  mrr: {_target_: framework.metrics.RetrievalMRR}
  recall: {_target_: framework.metrics.RetrievalRecall}
parameter_groups:
  no_decay: true
training:
  batch_size: 32
  max_epochs: 3
  clip_norm: 1.0
