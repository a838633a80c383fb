# A fully connected generator and discriminator, for update_rule=adversarial
_target_: framework.models.GAN
