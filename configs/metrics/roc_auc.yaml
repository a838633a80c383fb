# Adds the area under the ROC curve, averaged over the classes
roc_auc: {_target_: torchmetrics.AUROC, task: multiclass}
