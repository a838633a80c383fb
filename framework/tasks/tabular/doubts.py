"""Columns about which the config must say what is meant. All are reported at once."""

from collections.abc import Collection, Iterable, Sequence

from framework.data.annotations.prepared import Split
from framework.data.checks.problems import Kind, Problems
from framework.data.formats.cells import folded
from framework.tasks.tabular.column import Column
from framework.tasks.tabular.kinds import Guess
from framework.tasks.tabular.leaks import leaks
from framework.utils.console import log

UNCLEAR_COLUMN = Kind("Columns that can be read in two ways", "Name each in dataset.kinds or in dataset.ignore.")
UNREAD_COLUMN = Kind(
    "Columns that the model cannot read",
    "Name each in dataset.ignore, give it another kind in dataset.kinds, or add its encoder.",
)
GIVES_AWAY = Kind(
    "Columns that give the target away",
    "If one will not be known when predicting, name it in dataset.ignore. To use it, name it in dataset.kinds.",
)


def check_guesses(guesses: Iterable[tuple[str, Guess]], file: str, problems: Problems) -> None:
    for name, guess in guesses:
        if guess.is_unclear:
            problems.add(UNCLEAR_COLUMN, file, f"'{name}' {guess.doubt}")
        else:
            log.warning(f"The column '{name}' {guess.doubt}. dataset.kinds or dataset.ignore says what is meant.")


def check_unread(columns: Iterable[Column], file: str, problems: Problems) -> None:
    for column in columns:
        encoder = "model=tabular" if column.input == "row" else f"model/{column.input}_encoder=NAME"
        problems.add(UNREAD_COLUMN, file, f"'{column.name}' is of the kind {column.kind}, which needs {encoder}")


def check_leaks(columns: Sequence[Column], train: Split, named: Collection[str], problems: Problems) -> None:
    """The only input of a table is meant to give the target."""
    for name, leak in leaks(columns, train) if len(columns) > 1 else ():
        if folded(name) in map(folded, named):
            continue
        if leak.is_exact:
            remedy = f"dataset.ignore=[{name}] leaves it out"
            problems.add(GIVES_AWAY, train.table.layout.origin.name, f"'{name}': {leak.evidence}. {remedy}")
        else:
            log.warning(
                f"The column '{name}' tells much of the target: {leak.evidence}. If it will not be known when "
                "predicting, add it to dataset.ignore. Naming it in dataset.kinds ends this warning."
            )
