"""`lockstep status FOLDER...`"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from framework.checkpoint.store import CheckpointStore, update_of
from framework.errors import ConfigError, abridge
from framework.run_folder.history import read_history
from framework.run_folder.result import describe, describe_speed
from framework.run_folder.status import read_status
from framework.sweeps.ledger import SweepFolder
from framework.utils.console import duration, number, table
from framework.utils.files import RunFolder, read_json

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.
_MOST_SCORES = 4  # Columns of the table of several runs, beside the training loss.


def run(options: argparse.Namespace) -> None:
    folders = list(dict.fromkeys(folder for given in options.runs for folder in _folders_in(Path(given).expanduser())))
    sweeps = [sweep for folder in folders if (sweep := SweepFolder(folder)).ledger.exists()]
    runs = [RunFolder(folder) for folder in folders if RunFolder(folder).status.exists()]
    if len(folders) > 1 and runs:
        _show_table(runs)
    elif runs:
        _show_run(runs[0])
    for sweep in sweeps:
        from framework.sweeps.results.watching import show

        if len(folders) > 1:
            print()
        show(sweep, until_done=len(folders) == 1 and sys.stdout.isatty() and not options.once)
    if others := [folder for folder in folders if not _is_known(folder)]:
        named = abridge(others, 3)
        raise ConfigError(f"{named} is not a run folder or a sweep's: it has no status.json or sweep.json.")


def _folders_in(path: Path) -> list[Path]:
    """A file stands for its folder, and a folder of runs for all of them."""
    folder = path.parent if path.is_file() else path
    if _is_known(folder) or not folder.is_dir():
        return [folder]
    return sorted(filter(_is_known, folder.glob("[!.]*"))) or [folder]


def _is_known(folder: Path) -> bool:
    return RunFolder(folder).status.exists() or SweepFolder(folder).ledger.exists()


def _show_run(folder: RunFolder) -> None:
    status = read_status(folder)
    state, checkpoints = status["state"], CheckpointStore(folder.checkpoints).newest_first()
    speeds = read_history(folder.speed)
    scores = read_json(folder.result) if state == "finished" else _latest(folder)
    rows = {
        "state": "lost: its heartbeat has stopped. The same command continues it." if state == "lost" else state,
        "progress": f"update {_progress(status)}",
        "time left": _time_left(status),
        "speed": speeds and describe_speed(speeds[-1]),
        "workers": status.get("world_size"),
        "last seen": status.get("updated_at"),
        "checkpoint": checkpoints and f"update {update_of(checkpoints[0]):,}",
        **{split: describe(values) for split, values in scores.items()},
        "error": status.get("error"),
    }
    for name, value in rows.items():
        if value:
            print(_harmless(f"{name:11}{value}"))


def _show_table(folders: list[RunFolder]) -> None:
    """A row for each run, with its latest scores or its results. The errors follow."""
    statuses = [read_status(folder) for folder in folders]
    scores = [_scores(folder, status) for folder, status in zip(folders, statuses, strict=True)]
    of_val = dict.fromkeys(name for own in scores for name in own if name.startswith("val "))
    names = ["train loss", *sorted(of_val, key=lambda name: "/" in name)[:_MOST_SCORES]]
    rows = [["run", "state", "update", "time left", *names]]
    for folder, status, own in zip(folders, statuses, scores, strict=True):
        shown = [number(own[name]) if name in own else "-" for name in names]
        rows.append([str(folder.root), status["state"], _progress(status), _time_left(status) or "-", *shown])
    print(_harmless(table(rows)))
    for folder, status in zip(folders, statuses, strict=True):
        if error := status.get("error"):
            print(_harmless(f"\n{folder.root}: {error}"))


def _scores(folder: RunFolder, status: dict[str, Any]) -> dict[str, float]:
    splits = _latest(folder) | (read_json(folder.result) if status["state"] == "finished" else {})
    return {
        f"{split} {name}": value
        for split, values in splits.items()
        for name, value in values.items()
        if isinstance(value, int | float) and name not in ("update", "num_samples")
    }


def _latest(folder: RunFolder) -> dict[str, dict[str, Any]]:
    return {row.pop("split"): row for row in read_history(folder.metrics)}


def _progress(status: dict[str, Any]) -> str:
    update, total = status["update"], status.get("total_updates")
    return f"{update:,} of {total:,} ({update / total:.0%})" if total else f"{update:,}"


def _time_left(status: dict[str, Any]) -> str:
    left = status.get("seconds_left")
    return duration(left) if status["state"] == "running" and left is not None else ""


def _harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
