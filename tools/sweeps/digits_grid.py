"""Two models at three rates, on two seeds each. It runs on a laptop."""

import framework

framework.sweep(
    "digits",
    {"model": ["mlp", "convnet"], "optimizer.lr": [1e-3, 5e-3, 2e-2]},
    overrides={"training.max_epochs": 5},
    seeds=2,
)
