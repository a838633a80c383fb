# Adds Pearson's correlation between the predicted and the true numbers
pearson: {_target_: framework.metrics.Pearson}
