# A table of numbers, categories, dates, texts, images and sounds, of which one column is predicted
_target_: framework.data.Table
train: ???
target: ???
image_processor: {_target_: framework.data.ImageProcessor}
text_processor: {_target_: framework.data.TextProcessor}
audio_processor: {_target_: framework.data.AudioProcessor}
