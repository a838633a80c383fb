"""The `train` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from framework.cli.arguments import add_hydra_flags, split_experiment
from framework.errors import ConfigError
from framework.sweeps.flags import add_sweep_flags
from framework.utils.commands import Parser, exit_code_of
from framework.utils.imports import heavy_imports

EXAMPLES = """\
examples:
  train task=text_classification dataset.train=my.csv  a task, on your own data
  train config=digits                                  a shipped experiment, by name
  train config=shapes/configs/base.yaml optimizer.lr=3e-4
  train config=digits model=mlp backend=fsdp launcher.nproc_per_node=4
  train config=RUN/config.yaml run_type=test           train (default), val, test or predict
  train config=RUN/config.yaml training.max_epochs=40  extend a run
  train --config-path conf --config-name config        a Hydra project
  train -m config=digits optimizer.lr=1e-3,1e-2        a sweep; see `lockstep sweep --help`
  train config=... slurm.nodes=2 slurm.gpus_per_node=8 submit one job
  srun train config=...    mpirun -n 4 train config=...    torchrun ... -m framework config=...

The same command continues its run. `lockstep list` shows tasks, experiments and groups; --cfg job shows every key.
Exit codes: 0 finished, 1 failed, 2 bad config or input, 128 + signal when interrupted."""


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_code_of(lambda: _train(sys.argv[1:] if arguments is None else arguments, arguments is None))


def _train(arguments: Sequence[str], owns_process: bool) -> int | None:
    if owns_process and sys.platform == "linux":
        # Large tensors get fresh memory in each update. Torch then asks for huge pages, which take far fewer faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    parser = Parser(
        prog="train",
        usage="train (task=NAME | config=NAME_OR_FILE) [key=value ...] [--cfg job] [-m]",
        description="Train or evaluate one experiment.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config=, then overrides in Hydra's grammar")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the resolved config and exit")
    parser.add_argument("--resolve", action="store_true", help="as in Hydra; --cfg always resolves")
    parser.add_argument("-i", "--info", choices=["defaults"], help="print the configs that are composed, and exit")
    add_hydra_flags(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="run a sweep over the values, as in a=1,2")
    if {"-m", "--multirun"} & set(arguments) or any(word.startswith("slurm.") for word in arguments):
        add_sweep_flags(parser)
        return _sweep(parser.parse_intermixed_args(arguments))
    options = parser.parse_intermixed_args(arguments)
    experiment, overrides = split_experiment(options)

    # Each import waits until it is needed: --help takes neither, and a mistake in the config needs no torch.
    from framework.config.composition.compose import compose, compose_unchecked
    from framework.distributed.environment import read_topology
    from framework.utils.activity import doing
    from framework.utils.console import screen_output, show_warnings, table

    if options.info:
        listed = compose_unchecked(experiment, overrides).defaults_list
        rows = [(item.config_path, item.package, item.is_self, item.parent or "") for item in listed]
        print(table([("Config path", "Package", "_self_", "Parent"), *rows]))
        return None
    config = compose(experiment, overrides)
    if options.cfg:
        show_warnings(config.warnings)
        print(config.to_yaml(), end="")
        return None

    with screen_output(is_main_process=read_topology().rank == 0), doing("importing PyTorch"), heavy_imports():
        from framework.launchers.start import start, start_as_command

    (start_as_command if owns_process else start)(config)
    return None


def _sweep(options: argparse.Namespace) -> int:
    from framework.cli import sweep_command
    from framework.config.composition.overrides import parse_overrides

    if options.cfg or options.info:
        raise ConfigError("--cfg and --info show one run's config. For a sweep or a job, use --dry-run.")
    if not options.multirun:  # One job, so a decimal comma must not make two.
        parse_overrides([word for word in options.overrides if not word.startswith(("slurm.", "config="))])
    return sweep_command.run(options)
