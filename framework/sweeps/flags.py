"""The flags that a sweep script, `train -m` and `lockstep sweep` share."""

import argparse

from framework.utils.commands import count

EXAMPLES = """\
examples:
  optimizer.lr=1e-3,1e-2 model=mlp,convnet --seeds=3    every combination, on three seeds
  'optimizer.lr=tag(log,interval(1e-4,1e-1))' --draws=20 --sampler=tpe --pruner=median
  dataset.folds=5 'dataset.fold=range(5)'               cross-validation
  'model.depth,model.hidden=[1,64],[2,128]'             keys that vary together
  slurm.nodes=2 slurm.gpus_per_node=8 slurm.time=4:00:00 slurm.partition=NAME

The same command continues its sweep. `lockstep status FOLDER` shows its table."""


def add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sweeps")
    group.add_argument("--folder", help="where the sweep lives (default: sweeps/NAME)")
    group.add_argument("--seeds", type=count, metavar="N", help="run each setting on the seeds 0 to N-1")
    group.add_argument("--draws", type=count, metavar="N", help="how often to draw the random keys")
    group.add_argument("--sampler", metavar="NAME", help="draw from the results so far: tpe, gp or random")
    group.add_argument("--pruner", metavar="NAME", help="stop weak trials early: median, halving and others")
    group.add_argument("--at-once", type=count, metavar="N", help="the most trials that run at one time")
    group.add_argument("--metric", help="what ranks the table, on val: NAME, min:NAME or max:NAME")
    group.add_argument("--retry-failed", action="store_true", help="start failed trials again, with today's code")
    action = group.add_mutually_exclusive_group()
    action.add_argument("--dry-run", action="store_true", help="check and print the trials and the batch script")
    action.add_argument("--cancel", action="store_true", help="stop this sweep's jobs")
    group.add_argument("--wait", action="store_true", help="wait for the SLURM jobs")
    place = group.add_mutually_exclusive_group()
    place.add_argument("--local", action="store_true", help="run on this machine, whatever the SLURM options")
    place.add_argument("--here", action="store_true", help="run on the nodes of the allocation that you hold")
