# Adds BLEU, from sacrebleu
bleu: {_target_: framework.metrics.BLEU}
