# Several datasets, each a task with a head of its own
_target_: framework.data.Mixture
datasets: {}
