"""A CSV file with one row on each line, as programs write it, parsed by Arrow.

Arrow is lenient about quotation marks and names no lines, so every other file is left to `delimited_records`.
"""

import io
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from framework.data.formats.delimited import Header
from framework.data.formats.lines import MAX_ROW
from framework.tasks.tabular.blocks import Block, Cells

_CHARACTERS_AT_ONCE, _CHARACTERS_A_COLUMN = 2**21, 2**13


def plain_blocks(file: TextIO, header: Header, quotes: bool | None) -> list[Block] | None:
    """Read the rows below the header. Return None unless `delimited_records` would give the same, and no problem."""
    if len(names := header.names) < 2 or len(set(names)) < len(names):
        return None
    blocks, line, pattern = [], header.line + 1, _plain_lines(header.separator, quotes)
    size = min(max(_CHARACTERS_AT_ONCE, _CHARACTERS_A_COLUMN * len(names)), MAX_ROW // 2)
    while text := file.read(size):
        if len(rest := file.readline(size)) == size:
            return None
        text = (text + rest).removesuffix("\n") + "\n"
        if not pc.match_substring_regex(text, pattern).as_py() or (table := _parsed(text, header)) is None:
            return None
        trimmed = [pc.utf8_trim_whitespace(column) for column in table.columns]
        if pc.any(pc.equal(trimmed[-1], header.cells[-1])).as_py():  # Joined files repeat their header.
            return None
        filled = np.flatnonzero(sum(pc.binary_length(column).to_numpy() for column in trimmed))
        if len(filled):
            columns = {name: Cells.of_array(table[name].combine_chunks().take(filled)) for name in names}
            blocks.append(Block(line + filled, columns))
        line += len(table)
    return blocks


def _plain_lines(separator: str, quotes: bool | None) -> str:
    """A cell is wholly in quotes, or has none and begins with no space."""
    mark = rf"\x{ord(separator):02x}"
    bare = rf'[^ "\n\x{{feff}}{mark}][^"\n{mark}]*'
    cell = f"({bare})?" if quotes is False else rf'({bare}|"([^"\n]|"")*")?'
    return rf"\A({cell}({mark}{cell})*\n)*\z"


def _parsed(text: str, header: Header) -> pa.Table | None:
    content = text.encode()
    try:
        return csv.read_csv(
            io.BytesIO(content),
            csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=header.names),
            csv.ParseOptions(delimiter=header.separator, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict.fromkeys(header.names, pa.string())),
        )
    except pa.ArrowInvalid:  # A row has another number of cells.
        return None
