# Adds the share of generated texts that equal a reference
exact_match: {_target_: framework.metrics.ExactMatch}
