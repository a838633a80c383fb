# Adds a reward of 1 for a text whose answer equals the column `answer`
exact_match: {_target_: framework.rewards.ExactMatch}
