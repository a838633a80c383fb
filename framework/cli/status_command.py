"""`lockstep status FOLDER`"""

import argparse
import sys
from pathlib import Path

from framework.checkpoint.store import CheckpointStore, update_of
from framework.errors import ConfigError
from framework.run_folder.history import read_history
from framework.run_folder.result import describe
from framework.run_folder.status import read_status
from framework.sweeps.ledger import SweepFolder
from framework.utils.console import duration, printable
from framework.utils.files import RunFolder, read_json


def run(options: argparse.Namespace) -> None:
    path = Path(options.run).expanduser()
    folder = RunFolder(path.parent if path.is_file() else path)
    if (sweep := SweepFolder(folder.root)).ledger.exists():
        from framework.sweeps.results.watching import show

        show(sweep, until_done=sys.stdout.isatty() and not options.once)
        return
    status = read_status(folder)
    if not status:
        raise ConfigError(f"{folder.root} is not a run folder or a sweep's: it has no status.json or sweep.json.")
    state, update, total = status["state"], status["update"], status.get("total_updates")
    left = status.get("seconds_left")
    checkpoints = CheckpointStore(folder.checkpoints).newest_first()
    latest = {row.pop("split"): row for row in read_history(folder.metrics)}
    rows = {
        "state": "lost: its heartbeat has stopped. The same command continues it." if state == "lost" else state,
        "progress": f"update {update} of {total} ({update / total:.0%})" if total else f"update {update}",
        "time left": state == "running" and left is not None and duration(left),
        "workers": status.get("world_size"),
        "last seen": status.get("updated_at"),
        "checkpoint": checkpoints and f"update {update_of(checkpoints[0])}",
        **{
            split: describe(row) for split, row in (read_json(folder.result) if state == "finished" else latest).items()
        },
        "error": status.get("error"),
    }
    for name, value in rows.items():
        if value:
            print(printable(f"{name:11}{value}"))
