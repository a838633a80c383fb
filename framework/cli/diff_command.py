"""`lockstep diff RUN RUN`"""

import argparse
import filecmp
import textwrap
from collections.abc import Sequence
from pathlib import Path

from framework.run_folder import comparison
from framework.run_folder.comparison import Difference, StoredRun
from framework.run_folder.parting import Logged, shared_values
from framework.utils.console import number, printable, table
from framework.utils.files import RunFolder, read_json
from framework.utils.secrets import redact


def run(options: argparse.Namespace) -> None:
    paths = [Path(name).expanduser() for name in (options.first, options.second)]
    first, second = (
        StoredRun.read(name, RunFolder(path.parent if path.is_file() else path))
        for name, path in zip("AB", paths, strict=True)
    )
    parts = [
        "\n".join(map(_heading, (first, second))),
        _section("Settings", comparison.differing_settings(first, second)),
        _section("Code", comparison.differing_code(first, second)),
        _section("Data and starting weights", *comparison.differing_data(first, second)),
        _section("Versions", comparison.differing_versions(first, second)),
        _section("How they ran", comparison.differing_setup(first, second)),
        _course(shared_values(first.folder, second.folder)),
        _ending(first, second),
    ]
    print(printable(redact("\n\n".join(filter(None, parts)))))


def _heading(run: StoredRun) -> str:
    state = f"{run.status['state']} at update {run.status['update']:,}" if run.status else "no status"
    return f"{run.name}: {run.folder.root} ({state})"


def _section(title: str, rows: Sequence[Difference], notes: Sequence[str] = ()) -> str:
    if not rows and not notes:
        return f"{title}: no difference."
    lines = [table([("", "A", "B"), *rows])] if rows else []
    return f"{title}:\n" + textwrap.indent("\n".join([*lines, *notes]), "  ")


def _course(shared: list[Logged]) -> str:
    if not shared:
        return "The logs have no update in common. Runs compare best with the same training.log_interval."
    notes = []
    if not any(value[1:3] == ("train", "loss") for value in shared):
        notes.append("The training losses cannot be compared, since no two were logged for the same updates.")
    if not (differing := [value for value in shared if value.differs]):
        return " ".join([f"The logs agree wherever both have a value, up to update {shared[-1].update:,}.", *notes])
    update = differing[0].update
    if agreed := [value.update for value in shared if value.update < update]:
        notes.append(f"Their shared values agree up to update {agreed[-1]:,}.")
    beyond = next((value.update for value in differing if value.differs_beyond_rounding), None)
    if beyond != update:
        later = f"It is larger from update {beyond:,} on." if beyond else "So is each later one."
        notes.append(f"This difference is as small as rounding. {later}")
    rows = [_row(f"{own.split} {own.name}", own.first, own.second) for own in differing if own.update == update]
    return _section(f"The logs first differ at update {update:,}", rows, notes)


def _ending(first: StoredRun, second: StoredRun) -> str:
    """An extended run keeps its earlier results and weights until it finishes again."""
    if any(run.status.get("state") != "finished" for run in (first, second)):
        return ""
    ours, theirs = read_json(first.folder.result), read_json(second.folder.result)
    rows = [
        _row(f"{split} {name}", value, theirs[split][name])
        for split, values in ours.items()
        for name, value in values.items()
        if theirs.get(split, {}).get(name, value) != value
    ]
    if not (first.folder.weights.exists() and second.folder.weights.exists()):
        return _section("Results", rows)
    are_same = filecmp.cmp(first.folder.weights, second.folder.weights, shallow=False)
    return f"{_section('Results', rows)}\n\nThe final weights {'have the same bytes' if are_same else 'differ'}."


def _row(name: str, first: object, second: object) -> Difference:
    if not (isinstance(first, float) and isinstance(second, float)):
        return name, f"{first!s:.40}", f"{second!s:.40}"
    if number(first) != number(second):
        return name, number(first), number(second)
    digits = 8 if f"{first:.8g}" != f"{second:.8g}" else 17
    return name, f"{first:.{digits}g}", f"{second:.{digits}g}"
