# Adds F1, averaged over the classes
f1: {_target_: torchmetrics.F1Score, task: multiclass, average: macro}
