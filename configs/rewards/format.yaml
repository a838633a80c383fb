# Adds a reward of 1 for a text that matches a pattern
format: {_target_: framework.rewards.Format, pattern: "???"}
