# Adds Weights & Biases
wandb: {_target_: framework.training.WandB}
