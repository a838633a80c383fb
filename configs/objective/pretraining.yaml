# @package _global_
# Guess hidden words, and whether text and image belong together. Choose it after the dataset and the model.
dataset:
  mismatch: 0.5
  text_processor: {mask_probability: 0.15}
model:
  heads:
    classification: null
    words: {_target_: framework.models.MaskedLanguageHead}
    matching: {_target_: framework.models.MatchingHead}
losses:
  cross_entropy: null
  words: {_target_: framework.losses.ModelLoss, output_key: word_loss, count_key: masked}
  matching: {_target_: framework.losses.CrossEntropy, output_key: match_scores}
metrics:
  accuracy: null
  words: {_target_: framework.metrics.Accuracy, output_key: words, target_key: word_targets}
  matching: {_target_: framework.metrics.Accuracy, output_key: match_scores}
