# AdamW
_target_: torch.optim.AdamW
lr: auto   # 2e-5 if pretrained transformers train whole, 1e-4 for pretrained image backbones, and else 1e-3.
