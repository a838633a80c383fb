# Conversations, instructions, or prompts with completions, with or without images
_target_: framework.data.Chat
train: ???
