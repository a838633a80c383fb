seed: ${seed}
max_epochs: 10
