# Adds MixUp: each image is blended with another, and so are their targets
mixup: {_target_: framework.data.MixUp}
