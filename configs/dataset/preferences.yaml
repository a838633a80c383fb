# Prompts with a chosen and a rejected reply, as texts or turns, with or without images
_target_: framework.data.Preferences
train: ???
