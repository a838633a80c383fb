# Prompts, with any other columns for the rewards
_target_: framework.data.ChatPrompts
train: ???
