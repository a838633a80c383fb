# Any model of transformers, as it is
_target_: framework.models.TransformersModel
name: ???
model_class: AutoModelForSequenceClassification
