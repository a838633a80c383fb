# Files of plain text, by a tokenizer or by characters
_target_: framework.data.Text
train: ???
