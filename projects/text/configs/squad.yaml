# train config=squad dataset.root=SQUAD
# Fine-tunes DistilBERT to find the answers of SQuAD 1.1 or 2.0.
defaults:
  - task: question_answering

dataset:
  root: ???
  train: train-v*.json
  test: dev-v*.json  # The official test split is not public.
  val_fraction: 0.05
model:
  name: distilbert/distilbert-base-uncased
optimizer:
  lr: 5e-5
training:
  batch_size: 32
  max_epochs: 3
