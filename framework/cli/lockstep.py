"""The `lockstep` command. Each subcommand is imported only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

from framework import __version__
from framework.cli.arguments import add_hydra_flags
from framework.distributed.signals import handling_stop_signals
from framework.errors import Interrupted
from framework.sweeps.flags import EXAMPLES, add_sweep_flags
from framework.utils.commands import Parser, count, exit_code_of

# A signal unwinds these, so that they remove what is half written. Runs, sweeps and the server handle their own.
_WRITERS = ("export", "new", "report")


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_code_of(lambda: _run(sys.argv[1:] if arguments is None else arguments, arguments is None))


def _run(arguments: Sequence[str], owns_process: bool) -> int | None:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    options.owns_process = owns_process
    # With subcommands, argparse cannot take settings on both sides of a flag.
    if rest and (not hasattr(options, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.overrides += rest
    if options.command is None:
        parser.print_help()
        return None
    with handling_stop_signals(_interrupt) if options.command in _WRITERS else nullcontext():
        code: int | None = import_module(f"framework.cli.{options.command.replace('-', '_')}_command").run(options)
    return code


def _interrupt(number: int) -> None:
    raise Interrupted(number)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="lockstep", description="Tools around `train`.")
    parser.add_argument("--version", action="version", version=f"lockstep {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    listing = commands.add_parser("list", help="show the experiments and config groups")
    listing.add_argument("projects", nargs="*", metavar="PROJECT", help="project folders to include")
    new = commands.add_parser("new", help="write a project that trains at once")
    new.add_argument("name", metavar="NAME", help="the folder to make; its name is the Python package's")
    new.add_argument("--task", action="store_true", help="write a new kind of task, with its columns and predictions")
    status = commands.add_parser("status", help="show the state of one run or several, or a sweep's table")
    status.add_argument("runs", nargs="+", metavar="FOLDER", help="of a run or a sweep, or one that holds runs")
    status.add_argument("--once", action="store_true", help="on a terminal too, print a sweep's table and leave")
    diff = commands.add_parser("diff", help="show what differs between two runs, and where their logs part")
    diff.add_argument("first", metavar="RUN", help="a run's folder, finished or not")
    diff.add_argument("second", metavar="RUN", help="the run to compare it with")
    sweep = commands.add_parser(
        "sweep",
        help="run a grid here or on SLURM",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    sweep.add_argument("overrides", nargs="*", metavar="key=value", help="config=, then values and SLURM options")
    add_sweep_flags(sweep)
    verify = commands.add_parser("verify", help="check that an experiment gives one result on any layout")
    verify.add_argument("overrides", nargs="*", metavar="key=value", help="config=, then overrides, as for train")
    verify.add_argument("--updates", type=int, default=6, help="updates in each trial (default: 6)")
    verify.add_argument("--workers", type=int, default=2, help="processes to compare with one (default: 2)")
    doctor = commands.add_parser("doctor", help="start as a job would, and check ranks, disk and network")
    doctor.add_argument("overrides", nargs="*", metavar="key=value", help="the job's config= and overrides, if any")
    inspect = commands.add_parser("inspect", help="show how an experiment's data is read, and train nothing")
    inspect.add_argument("overrides", nargs="*", metavar="key=value", help="config=, then overrides, as for train")
    inspect.add_argument("--samples", type=int, default=3, help="samples to show of each split (default: 3)")
    find_lr = commands.add_parser("find-lr", help="suggest a learning rate, from a short test that leaves no run")
    find_lr.add_argument("overrides", nargs="*", metavar="key=value", help="config=, then overrides, as for train")
    find_lr.add_argument("--min-lr", type=float, default=1e-7, help="the first update's rate (default: 1e-7)")
    find_lr.add_argument("--max-lr", type=float, default=10.0, help="the last update's rate (default: 10)")
    find_lr.add_argument("--updates", type=int, default=200, help="updates from one to the other (default: 200)")
    find_lr.add_argument("--to", metavar="FILE", default="find-lr.png", help="the picture (default: find-lr.png)")
    for command in (sweep, verify, doctor, inspect, find_lr):
        add_hydra_flags(command)
    report = commands.add_parser("report", help="write an HTML page about a run, or one that compares several")
    report.add_argument("runs", nargs="+", metavar="FOLDER", help="of a run, several runs, or a sweep")
    report.add_argument("--to", metavar="FILE", help="default: report.html in the one folder, or else here")
    report.add_argument("--split", choices=("train", "val", "test"), help="whose samples to show (default: val)")
    report.add_argument("--trust", action="store_true", help="let the run's config name code, URLs and folders")
    infer = commands.add_parser("infer", help="print a trained model's prediction for one sample, as JSON")
    infer.add_argument("run", metavar="FOLDER", help="a finished run, or a copy of its model/")
    infer.add_argument("--image", metavar="FILE", action="append", help="a model that generates text takes several")
    infer.add_argument("--text", action="append")
    infer.add_argument("--features", metavar="FILE", help="region features, as .npy or .npz")
    infer.add_argument("--audio", metavar="FILE")
    infer.add_argument("--video", metavar="FILE")
    infer.add_argument("--row", metavar="JSON", help="a table's or a task's columns, as one object")
    infer.add_argument("--file", metavar="FILE", help="a table, for whose rows it prints a line each")
    infer.add_argument("--task", help="for a model of a mixture: the name of one of its parts")
    export = commands.add_parser("export", help="write a trained model in another library's format")
    export.add_argument("run", metavar="FOLDER", help="a finished run, or a copy of its model/")
    export.add_argument("--format", required=True, help="onnx, torch, transformers, peft, or one that the task adds")
    export.add_argument("--task", help="for a model of a mixture: the name of one of its parts")
    export.add_argument("--to", required=True, metavar="FOLDER", help="a new or empty folder")
    serve = commands.add_parser("serve", help="answer HTTP requests with a trained model")
    serve.add_argument("run", metavar="FOLDER", help="a finished run, or a copy of its model/")
    serve.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    serve.add_argument("--batch-size", type=count, default=32, help="the most samples in one pass (default: 32)")
    serve.add_argument("--max-mb", type=count, default=32, help="the largest request (default: 32)")
    serve.add_argument(
        "--max-tokens",
        type=count,
        help="the longest prompt (default: what the model reads, up to 8192), or text read in windows (32768)",
    )
    serve.add_argument("--max-connections", type=count, default=128, help="requests in hand at once (default: 128)")
    serve.add_argument("--timeout", type=count, default=120, help="seconds for one request (default: 120)")
    for command in (infer, serve):
        command.add_argument("--device", default="cpu", choices=("cpu", "cuda", "mps"))
        command.add_argument("overrides", nargs="*", metavar="generation.KEY=VALUE", help="for text generation")
    for command in (infer, export, serve):
        command.add_argument("--base", metavar="FOLDER", help="the base model of model.lora, if it is not in the cache")
        command.add_argument(
            "--trust", action="store_true", help="let the folder name code to run, such as a project's"
        )
        command.add_argument("--user-dir", metavar="FOLDER", help="where that project is, if it has moved")
    return parser
