# One transformer over words and image patches
_target_: framework.models.ViLT
name: dandelin/vilt-b32-mlm
heads:
  classification: {_target_: framework.models.ClassificationHead}
