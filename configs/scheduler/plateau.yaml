# Half the rate when the validation loss stops falling
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
metric: loss
factor: 0.5
patience: 2
