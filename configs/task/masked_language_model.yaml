# @package _global_
# train task=masked_language_model dataset.train=texts.txt
# Adapts a pretrained encoder, such as BERT, to your texts by hiding some of their tokens and predicting them.
defaults:
  - scheduler: warmup_linear

dataset:
  _target_: framework.data.MaskedTexts
  train: ???
  text_processor: {_target_: framework.data.WindowProcessor}
model:
  _target_: framework.models.MaskedLM
  name: distilbert/distilbert-base-uncased
losses:
  cross_entropy: null
  language_model: {_target_: framework.losses.LanguageModelLoss}
metrics:
  perplexity: {_target_: framework.metrics.Perplexity}
  accuracy: {output_key: best}
parameter_groups:
  no_decay: true
training:
  batch_size: 16
  max_epochs: 3
  clip_norm: 1.0
