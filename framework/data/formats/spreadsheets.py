"""Records from a spreadsheet's file, with the values that its cells show."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from framework.data.checks.problems import Kind, Origin, Problems
from framework.data.formats.delimited import HEADER_WITHIN, SAME_NAME, HeaderScore
from framework.data.formats.layout import Layout, Records
from framework.errors import abridge
from framework.utils.imports import optional

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
BAD_WORKBOOK = Kind("Spreadsheets that cannot be read", "Name one whole file, with the table on one sheet.")


def sheet_records(path: Path, sheet: str | None, score: HeaderScore, layout: Layout, problems: Problems) -> Records:
    layout.origin = Origin(layout.origin.name, "row")
    rows = _rows(path, sheet, problems)
    top = [[str(_value(cell)).strip() for cell in row] for row in rows[:HEADER_WITHIN]]
    # A title or notes may stand above the header.
    candidates = [(score(row), sum(map(bool, row)) > 1, -line) for line, row in enumerate(top, 1) if any(row)]
    if not candidates:
        return
    line = -max(candidates)[2]
    header = top[line - 1]
    names = {place: name or f"column {place + 1}" for place, name in enumerate(header)}
    names = {
        place: name for place, name in names.items() if header[place] or any(row[place] != "" for row in rows[line:])
    }
    for name in {name for name in header if name and score([name]) and header.count(name) > 1}:
        problems.add(SAME_NAME, layout.origin.at(line), f"the header has '{name}' twice")
    for number, row in enumerate(rows[line:], line + 1):
        if any(cell != "" for cell in row):
            yield number, {name: _value(row[place]) for place, name in names.items()}


def _rows(path: Path, sheet: str | None, problems: Problems) -> list[list[Any]]:
    library = optional("python_calamine")
    try:
        with library.CalamineWorkbook.from_path(path) as book:
            shown = [own.name for own in book.sheets_metadata if own.visible == library.SheetVisibleEnum.Visible]
            names = [sheet] if sheet else [name for name in shown if book.get_sheet_by_name(name).height]
            if len(names) == 1 and names[0] in book.sheet_names:
                return _unmerged(book.get_sheet_by_name(names[0]))
            if names:
                detail = f"it has the sheets {abridge(book.sheet_names)}. Name one in dataset.sheet, or save it alone"
                problems.add(BAD_WORKBOOK, str(path), detail)
    except library.CalamineError as error:
        problems.add(BAD_WORKBOOK, str(path), str(error))
    return []


def _unmerged(sheet: Any) -> list[list[Any]]:
    """A cell that spans rows is stored in the first alone. One that spans columns is a title or a note."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _value(cell: Any) -> Any:
    """A spreadsheet stores whole numbers as real ones."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return cell.total_seconds() if isinstance(cell, timedelta) else cell
