# Adds CutMix: each image gets a patch of another, and their targets are blended by area
cutmix: {_target_: framework.data.CutMix}
