# Adds a reward that falls from 0 to -1 as a text grows
length: {_target_: framework.rewards.LengthPenalty}
