# WebDataset tars, Parquet or JSONL in many files, on a disk or behind URLs
_target_: framework.data.Shards
train: ???
image_processor: {_target_: framework.data.ImageProcessor}
text_processor: {_target_: framework.data.TextProcessor}
audio_processor: {_target_: framework.data.AudioProcessor}
