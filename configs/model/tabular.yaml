# Embedded numbers and categories; model/text_encoder=NAME and the like add a table's other columns
defaults:
  - text_encoder: null
  - image_encoder: null
  - audio_encoder: null

_target_: framework.models.Tabular
table_encoder: {_target_: framework.models.TableEncoder}
heads:
  classification: {_target_: framework.models.ClassificationHead}
