# train config=digits_gan
# A small Wasserstein GAN that draws the UCI digits: a minute on a laptop, and no network.
defaults:
  - dataset: digits
  - model: gan
  - update_rule: adversarial
  - optimizer: adam
  - scheduler: warmup_linear

model:
  latent_size: 32
update_rule:
  latent_size: ${model.latent_size}
  n_critic: 2
  gradient_penalty: 1.0
losses:
  discriminator: {kind: wasserstein}
  generator: {kind: wasserstein}
optimizer:               # It gets what the others leave: the generator.
  lr: 2e-3
  betas: [0.5, 0.9]
scheduler:
  warmup_updates: 0
optimizers:
  discriminator:
    lr: 2e-3
    betas: [0.5, 0.9]
    scheduler: {_target_: framework.optim.WarmupDecay, decay: linear}
training:
  batch_size: 64
  micro_batch_size: 32   # A fixed size keeps the noise the same on any number of workers.
  max_updates: 12000
  log_interval: 1000
  evaluation_interval: 2000
