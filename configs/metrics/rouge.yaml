# Adds ROUGE-1, -2 and -L
rouge: {_target_: framework.metrics.ROUGE}
