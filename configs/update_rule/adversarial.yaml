# @package _global_
# A GAN: the model's `generator` and `discriminator` train in turn, each with an optimizer of its own
update_rule:
  _target_: framework.rules.Adversarial
  latent_size: ???
optimizers:
  discriminator: {_target_: torch.optim.Adam, modules: [discriminator], lr: 2e-4, betas: [0.5, 0.999]}
losses:
  cross_entropy: null
  discriminator: {_target_: framework.losses.DiscriminatorLoss}
  generator: {_target_: framework.losses.GeneratorLoss}
metrics:
  accuracy: null
