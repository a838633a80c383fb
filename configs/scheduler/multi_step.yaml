# A tenth of the rate after each of the given updates
_target_: torch.optim.lr_scheduler.MultiStepLR
milestones: ???
gamma: 0.1
interval: update
