"""A random search in two-node jobs. Add your cluster's names, as in slurm.partition=gpu; --local runs it here."""

import framework

framework.sweep(
    "fashion_mnist",
    {
        "optimizer.lr": framework.LogUniform(3e-4, 1e-2),
        "model.dropout": framework.Uniform(0.1, 0.5),
        ("training.batch_size", "training.max_epochs"): [(512, 20), (1024, 30)],
    },
    draws=8,
    slurm={"nodes": 2, "gpus_per_node": 4, "time": "1:00:00"},
    at_once=4,
)
