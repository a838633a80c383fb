# Any dataset that Hugging Face's datasets can load
_target_: framework.data.HuggingFace
name: ???
image_processor: {_target_: framework.data.ImageProcessor}
text_processor: {_target_: framework.data.TextProcessor}
