# @package _global_
# Predict each scored token, in nats a token; with the perplexity
losses:
  cross_entropy: null
  language_model: {_target_: framework.losses.LanguageModelLoss}
metrics:
  accuracy: null
  perplexity: {_target_: framework.metrics.Perplexity}
