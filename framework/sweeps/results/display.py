"""A sweep's table on the screen."""

from collections import Counter

from rich import box
from rich.console import Console, Group
from rich.table import Table as Grid
from rich.text import Text

from framework.errors import abridge
from framework.sweeps.ledger import SweepFolder, text_of
from framework.sweeps.results.table import ResultRow, ResultTable
from framework.utils.console import number

MAX_ROWS = 50
_MAX_CAUSES = 20


def screen() -> Console:
    """In a file or a pipe, no line is wrapped."""
    return Console(highlight=False) if Console().is_terminal else Console(highlight=False, width=1000)


def render(table: ResultTable, folder: SweepFolder) -> Group:
    """Users' text goes in as `Text`, so that brackets in it are not read as markup."""
    metric = table.ranked_by.partition("/")[2]
    known = {name for row in table.rows for outcome in row.outcomes for name in outcome.scores}
    names = [table.ranked_by, *(name for name in ("val/loss", f"test/{metric}") if name in known - {table.ranked_by})]
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in (*table.keys, *(name.replace("/", " ", 1) for name in names), "state", "trials"):
        grid.add_column(Text(heading), overflow="fold")
    for row in table.rows[:MAX_ROWS]:
        values = ["-" if value is None else text_of(value)[:60] for value in row.values.values()]
        cells = [*values, *(score_text(row, name) for name in names), _states(row)]
        grid.add_row(*map(Text, [*cells, " ".join(outcome.trial.name for outcome in row.outcomes)]))
    trials = [outcome.trial for outcome in table.outcomes]
    explained: dict[str, list[str]] = {}
    for trial in sorted((trial for trial in trials if trial.cause), key=lambda trial: trial.state != "failed"):
        explained.setdefault(f"{trial.state}: {trial.cause}", []).append(trial.name)
    lines = [f"{abridge(names, 3)} {cause}" for cause, names in explained.items()][:_MAX_CAUSES]
    if len(table.rows) > MAX_ROWS or len(explained) > _MAX_CAUSES:
        lines.append("The rest is in results.csv.")
    counts = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items())
    return Group(grid, Text("\n".join(["", *lines, f"{counts}, in {folder.root}"])))


def score_text(row: ResultRow, name: str) -> str:
    mean, deviation = row.summary(name)
    if mean is None:
        return "not finite" if row.scores(name) else "-"
    text = number(mean) + ("" if deviation is None else f" ± {number(deviation, 2)}")
    return text if row.is_final else f"({text})"


def _states(row: ResultRow) -> str:
    several = len(row.outcomes) > 1
    text = ", ".join(f"{count} {state}" if several else state for state, count in row.states.items())
    progress = [outcome.progress for outcome in row.outcomes if outcome.progress is not None]
    return f"{text} {min(progress):.0%}" if progress else text
