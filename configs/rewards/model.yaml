# Adds the score of a reward model
model: {_target_: framework.rewards.RewardModel, name: "???"}
