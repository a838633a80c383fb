# A multilayer perceptron on flattened images
_target_: framework.models.MLP
