# Your own JSONL, JSON, CSV, TSV or Parquet, with images, texts and labels
_target_: framework.data.Annotations
train: ???
image_processor: {_target_: framework.data.ImageProcessor}
text_processor: {_target_: framework.data.TextProcessor}
region_processor: {_target_: framework.data.RegionProcessor}
