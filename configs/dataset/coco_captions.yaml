# COCO's captions, as downloaded
_target_: framework.data.COCOCaptions
root: ???
image_processor: {_target_: framework.data.ImageProcessor}
text_processor: {_target_: framework.data.TextProcessor}
region_processor: {_target_: framework.data.RegionProcessor}
