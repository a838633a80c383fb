# 48,248 questions about pictures of a shape, from the package easy-vqa
_target_: framework.data.EasyVQA
image_processor: {_target_: framework.data.ImageProcessor}
text_processor: {_target_: framework.data.TextProcessor}
