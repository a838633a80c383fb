# Adds Spearman's rank correlation between the predicted and the true numbers
spearman: {_target_: framework.metrics.Spearman}
