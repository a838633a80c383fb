# Any torch datasets, each with a _target_
_target_: framework.data.Splits
train: ???
