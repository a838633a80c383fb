# @package _global_
# train task=question_answering dataset.train=questions.json
# Fine-tunes a pretrained transformer to find the answer to a question in a passage, from SQuAD's JSON or from rows.
defaults:
  - scheduler: warmup_linear

dataset:
  _target_: framework.data.Questions
  train: ???
  task: {_target_: framework.tasks.QuestionAnswering}
  text_processor: {_target_: framework.data.WindowProcessor, max_length: 384}
model:
  _target_: framework.models.TransformersModel
  name: distilbert/distilbert-base-cased-distilled-squad  # It has learnt the job already, so a few examples suffice.
  model_class: AutoModelForQuestionAnswering
  config: {num_labels: 2}  # A start and an end, also where the checkpoint had classes.
  outputs: {start_logits: start_logits, end_logits: end_logits}
losses:
  cross_entropy: null
  answer: {_target_: framework.losses.AnswerLoss}
metrics:
  accuracy: null
  f1: {_target_: framework.metrics.SQuAD}
  exact_match: {_target_: framework.metrics.SQuAD, kind: exact_match}
parameter_groups:
  no_decay: true
  head_lr_multiplier: 20
training:
  batch_size: 16
  max_epochs: 4
  clip_norm: 1.0
  compile: false  # Each new number of windows would be compiled anew.
  early_stop: {metric: f1, patience: 2}
