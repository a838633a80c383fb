# Adds CIDEr-D
cider: {_target_: framework.metrics.CIDEr}
