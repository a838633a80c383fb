# @package _global_
# train task=token_classification dataset.train=train.conll
# Fine-tunes a pretrained transformer to find entities, from CoNLL, tokens with tags, or texts with spans.
defaults:
  - scheduler: warmup_linear

dataset:
  _target_: framework.data.TaggedTexts
  train: ???
  task: {_target_: framework.tasks.TokenClassification}
  text_processor: {_target_: framework.data.WindowProcessor}
model:
  _target_: framework.models.TokenClassifier
  name: FacebookAI/roberta-base  # It keeps capitals, which say much about a name, and has no unknown token.
losses:
  cross_entropy: {class_dim: -1}
metrics:
  accuracy: null
  f1: {_target_: framework.metrics.EntityScore}
  precision: {_target_: framework.metrics.EntityScore, measure: precision}
  recall: {_target_: framework.metrics.EntityScore, measure: recall}
parameter_groups:
  no_decay: true
  head_lr_multiplier: 20
training:
  batch_size: 16
  max_epochs: 10
  clip_norm: 1.0
  early_stop: {metric: f1, patience: 3}
