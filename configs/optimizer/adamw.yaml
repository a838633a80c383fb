# AdamW
_target_: torch.optim.AdamW
lr: 1e-3
