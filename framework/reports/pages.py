"""What goes on each kind of page. The templates escape all of it."""

import math
import os
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from framework.errors import LockstepError, abridge
from framework.reports import charts, errors
from framework.reports.pictures import picture_rows
from framework.reports.runs import MOST_CURVES, Run, curves_of_one, curves_of_several
from framework.run_folder import fingerprint
from framework.run_folder.public_settings import public_settings, public_text
from framework.sweeps import states
from framework.sweeps.ledger import SweepFolder, text_of
from framework.sweeps.results.display import score_text
from framework.sweeps.results.table import ResultRow, ResultTable, build_table
from framework.utils.console import log, number
from framework.utils.files import RunFolder
from framework.utils.imports import heavy_imports
from framework.utils.secrets import HIDDEN, without_secrets

_MOST_ROWS, _LONGEST_TEXT = 200, 600
_THRESHOLDS = {"BCEWithLogitsLoss": 0.0, "BinaryCrossEntropy": 0.0, "BCELoss": 0.5}  # For one score, and two classes.


def run_page(folder: RunFolder, split: str | None, trust: bool) -> str:
    run = Run.read(folder, folder.root.name)
    split = split or ("test" if "test" in run.results and "val" not in run.results else "val")
    tasks: dict[Any, errors.Errors] = {}
    samples: dict[int, Any] = {}
    note = None
    if changes := fingerprint.changed_since(folder):
        note = f"The data has changed since the run: {abridge(changes, 3)}. The samples are of the new data."
    try:
        tasks, samples = _look_at_samples(folder, split, trust)
    except LockstepError as error:
        note = f"The report shows no samples. {error}"
    if note := note and public_text(folder, note):
        log.warning(note)
    logged = {"charts": curves_of_one(run), "pictures": picture_rows(folder)}
    pieces = (piece for sample in samples.values() for text in sample.marked.values() for piece in text)
    labels = sorted({label for piece in pieces for label in piece.inside})
    shown = {"samples": samples, "label_colours": dict(zip(labels, cycle(charts.COLOURS)))}
    return _render("run.html", run=run, **logged, **shown, split=split, tasks=tasks, note=note)


def comparison_page(folders: Sequence[RunFolder]) -> str:
    common = os.path.commonpath([folder.root.parent for folder in folders])
    runs = [Run.read(folder, os.path.relpath(folder.root, common)) for folder in folders]
    keys = dict.fromkeys(key for run in runs for key in run.changed)
    differing = [key for key in keys if len({text_of(run.settings.get(key)) for run in runs}) > 1]
    scores = dict.fromkeys((split, name) for run in runs for split in run.results for name in run.results[split])
    shared = {key: runs[0].settings.get(key) for key in keys if key not in differing}
    return _render("runs.html", runs=runs, keys=differing, scores=scores, shared=shared, charts=curves_of_several(runs))


def sweep_page(folder: SweepFolder) -> str:
    states.refresh(ledger := folder.read(), folder, queue_is_needed=False)
    table = build_table(ledger, folder)
    begun = [[run for own in row.outcomes if (run := folder.run(own.trial)).status.exists()] for row in table.rows]
    best = [Run.read(own[0], f"trial {own[0].root.name}") for own in [own for own in begun if own][:MOST_CURVES]]
    hidden = {key for own in begun for run in own[:1] for key, value in public_settings(run).items() if value == HIDDEN}
    names = [name for name in table.score_names if not name.startswith("train/") or name == table.ranked_by]
    rows = [
        {"values": without_secrets(row.values, hidden), "scores": [score_text(row, name) for name in names], "row": row}
        for row in table.rows[:_MOST_ROWS]
    ]
    failed = [own.trial for own in table.outcomes if own.trial.state == "failed"][:_MOST_ROWS]
    return _render(
        "sweep.html",
        name=folder.root.name,
        table=table,
        rows=rows,
        names=names,
        causes={trial.name: public_text(folder.run(trial), trial.cause or "") for trial in failed},
        effects=[chart for key in table.keys if key not in hidden and (chart := _effect(table, key))],
        charts=curves_of_several(best),
        shared={key: value for key, value in (best[0].changed if best else {}).items() if key not in table.keys},
    )


def _effect(table: ResultTable, key: str) -> charts.Chart | None:
    def points(rows: Sequence[ResultRow]) -> list[Any]:
        return [(row.values[key], row.summary(table.ranked_by)[0]) for row in rows]

    final, others = ([row for row in table.rows if row.is_final == wanted] for wanted in (True, False))
    series = [charts.Series("finished", points(final), 0), charts.Series("not finished", points(others), 7)]
    return charts.scatter_chart(table.ranked_by.replace("/", " ", 1), key, series)


def _look_at_samples(folder: RunFolder, split: str, trust: bool) -> tuple[dict[Any, errors.Errors], dict[int, Any]]:
    with heavy_imports():
        from framework.data.loading.tasks import has_targets
        from framework.evaluation.predictions import with_saved_pictures
        from framework.reports.predictions import config_for, predictions_file, read_rows
        from framework.reports.samples import loaded_data, show_samples

    config = config_for(folder, split, trust)
    tasks: dict[Any, errors.Errors] = {}
    losses = (str(loss["_target_"]).rpartition(".")[2] for loss in config.settings.losses.values() if loss)
    threshold = next((_THRESHOLDS[name] for name in losses if name in _THRESHOLDS), None)
    path = predictions_file(config)
    with loaded_data(config) as data:
        dataset = data.readers[split].dataset
        for position, row in enumerate(read_rows(path)):
            name, review = row.get("task"), None if threshold is None else errors.as_two_classes(row, threshold)
            task = data.tasks[name]
            if review is None and task.has("review") and has_targets(dataset, name):
                review = task.review(with_saved_pictures(row, path.parent / split), is_labelled=True)
            review = review or task.review(row, is_labelled=False)
            tasks.setdefault(name, errors.Errors()).add(position, row, review)
        rows = {judged.position: judged.row for own in tasks.values() for judged in own.shown()}
        return tasks, show_samples(data, split, rows, path.parent)


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"shown": _shown, "exact": _exact}
    environment.globals |= {"errors": errors, "most_rows": _MOST_ROWS, "most_curves": MOST_CURVES}
    environment.globals["colours"] = charts.COLOURS
    return environment.get_template(template).render(**values).encode(errors="replace").decode()


def _shown(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if not isinstance(value, float):
        return _exact(value)
    return f"{value:,.7g}" if 1e3 <= abs(value) < 1e7 else number(value)  # A target keeps its cents.


def _exact(value: Any) -> str:
    text = text_of(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} ..."
