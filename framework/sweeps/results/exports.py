"""A sweep's table as CSV and JSON, and its finished trials for TensorBoard's HParams view."""

import csv
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.config.run_hash import digest
from framework.sweeps.ledger import SweepFolder, label, text_of
from framework.sweeps.results.table import Outcome, ResultTable
from framework.utils.files import FORMAT_VERSION, replacing, spreadsheet_text, write_json


def export(table: ResultTable, folder: SweepFolder) -> None:
    content = {"format_version": FORMAT_VERSION, "ranked_by": table.ranked_by, "rows": table.records()}
    write_json(folder.root / "results.json", content)
    _write_csv(table, folder.root / "results.csv")
    _link_best(table, folder)
    for row in table.rows:
        for outcome in row.outcomes:
            place = folder.tensorboard / outcome.trial.name
            # In somebody else's sweep, a trial's name or a link may lead to files of the user's.
            if outcome.trial.state == "finished" and place.resolve().is_relative_to(folder.root):
                _write_hparams(row.values, outcome, place)


def _link_best(table: ResultTable, folder: SweepFolder) -> None:
    """A file or folder of the user's under that name stays."""
    link, rows = folder.root / "best", table.rows[:1]
    ranked = [row for row in rows if row.is_final and row.summary(table.ranked_by)[0] is not None]
    best = [own.trial for row in ranked for own in row.outcomes if own.trial.state == "finished"]
    with suppress(OSError):  # Not every disk has links, and another look may be making this one.
        target = folder.run(best[0]).root.relative_to(folder.root) if best else None
        if link.is_symlink() and link.readlink() != target:
            link.unlink()
        if target:
            link.symlink_to(target)


def _write_csv(table: ResultTable, path: Path) -> None:
    names = table.score_names
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        scores = [f"{name} {part}" for name in names for part in ("mean", "std")]
        writer.writerow(map(_cell, [*table.keys, *scores, "finished", "trials", "causes"]))
        for row in table.rows:
            trials = [outcome.trial for outcome in row.outcomes]
            causes = "; ".join(f"{trial.name} {trial.state}: {trial.cause}" for trial in trials if trial.cause)
            summaries = [part for name in names for part in row.summary(name)]
            listed = " ".join(f"trials/{trial.name}" for trial in trials)
            writer.writerow(map(_cell, [*row.values.values(), *summaries, row.states["finished"], listed, causes]))


def _cell(value: Any) -> str:
    text = "" if value is None else text_of(value)
    return spreadsheet_text(text) if isinstance(value, str) else text


def _write_hparams(values: dict[str, Any], outcome: Outcome, folder: Path) -> None:
    """The seeds of one setting share a group, which the view averages. Not through torch, which is slow to import."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams import metadata, plugin_data_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    path = folder / f"events.out.tfevents.{digest([values, outcome.scores])}"
    if path.exists():
        return
    session = plugin_data_pb2.SessionStartInfo(group_name=label(values) or "all")
    for key, value in values.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            session.hparams[key].number_value = value
        else:
            session.hparams[key].string_value = text_of(value)
    about = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_start_info=session))
    entries = [Summary.Value(tag=metadata.SESSION_START_INFO_TAG, metadata=about)]
    entries += [Summary.Value(tag=name, simple_value=score) for name, score in outcome.scores.items()]
    for outdated in folder.glob("events.out.tfevents.*"):
        outdated.unlink(missing_ok=True)
    with replacing(path) as partial, partial.open("wb") as file:
        for event in (Event(file_version="brain.Event:2"), *(Event(summary=Summary(value=[item])) for item in entries)):
            event.wall_time = time.time()
            RecordWriter(file).write(event.SerializeToString())
