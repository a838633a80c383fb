"""Reading a manifest: a row for each recording or part of one, under the names that people give its columns."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from framework.data.annotations.checks import BAD_SOUND, sound_problem
from framework.data.annotations.columns import FIRST_ROWS
from framework.data.annotations.sound_parts import PART_ROLES, UNREAD_PARTS, known_part, part_of, unread_start
from framework.data.checks.paths import FileFinder
from framework.data.checks.problems import Origin, Problems
from framework.data.column_values import BAD_ROW
from framework.data.datasets.rows import MISSING_COLUMN
from framework.data.formats.cells import as_file, as_id, folded
from framework.data.formats.layout import Layout, Records
from framework.data.formats.records import read_records
from framework.data.processors.audio_io import SUFFIXES, Part
from framework.errors import abridge

# If a file has several of a role's names, the first wins.
USUAL_NAMES = {
    "audio": ("audio", "audio_filepath", "audio_path", "wav", "wav_filename", "path", "file", "file_name", "filename"),
    "text": ("text", "sentence", "transcript", "transcription", "normalized_text"),
    "speaker": ("speaker", "speaker_id", "client_id", "spk_id"),
    "id": ("id",),
    "split": ("split",),
}


def manifest_rows(
    path: Path, folder: Path, named: Mapping[str, str | None], needs_text: bool, layout: Layout, problems: Problems
) -> Records:
    """Yield each line's number and its cells by role, with `part` in place of its times. Paths start from `folder`."""
    known = {*chain.from_iterable(USUAL_NAMES.values()), *map(folded, filter(None, named.values()))}
    records = read_records(path, lambda header: len(known & set(map(folded, header))), None, layout, problems)
    rows = ((place, {folded(str(name)): cell for name, cell in record.items()}) for place, record in records)
    if not (first := list(islice(rows, FIRST_ROWS))):
        return
    some = [record for _, record in first]
    header = list(dict.fromkeys(chain.from_iterable(some)))
    found = _columns(header, named)
    required = ["audio", *(role for role in named if named[role] and role not in ("text", "split"))]
    if missing := [role for role in required + (["text"] if needs_text else []) if found.get(role) not in header]:
        wanted = abridge(repr(named.get(role) or role) for role in dict.fromkeys(missing))
        problems.add(MISSING_COLUMN, layout.origin.name, f"no {wanted}, only {abridge(header)}")
        return
    if "start" not in {*found, *named} and (name := unread_start(some, found["audio"], header)):
        problems.add(UNREAD_PARTS, layout.origin.name, f"rows with one sound differ in '{name}'")
    if not needs_text and all(record.get(found.get("text", "")) in (None, "") for record in some):
        found.pop("text", None)
    has_clips = (folder / "clips").is_dir()  # Common Voice keeps its sounds there, and does not say so in its paths.
    for index, (place, record) in enumerate(chain(first, rows)):
        if new := [name for name in record if name not in header]:  # In joined manifests, times may begin late.
            header += new
            found |= {role: name for role, name in _columns(header, named).items() if role in PART_ROLES}
        cells = {role: record.get(name) for role, name in found.items() if name in header}
        try:
            audio = as_file(cells["audio"], "'audio'")
            if has_clips and isinstance(audio, str) and os.path.exists(folder / "clips" / audio):
                audio = audio if os.path.exists(folder / audio) else f"clips/{audio}"
            yield place, cells | {"audio": audio, "id": as_id(cells.get("id", index)), "part": part_of(cells)}
        except ValueError as error:
            problems.add(BAD_ROW, layout.origin.at(place), str(error))


def _columns(header: list[str], named: Mapping[str, str | None]) -> dict[str, str]:
    """Return each role's column. A role that the config sets to null has none."""
    given = {role: folded(name) for role, name in named.items() if name}
    free = [name for name in header if name not in given.values()]
    usual = {role: name for role, names in USUAL_NAMES.items() for name in reversed(names) if name in free}
    if "start" not in named:
        usual |= known_part(free)
    elif named["start"] and not named.keys() & {"end", "duration"}:
        usual |= next(({name: name} for name in ("duration", "end") if name in free), {})
    return {role: name for role, name in usual.items() if role not in named} | given


def recordings_in(path: Path) -> Iterator[tuple[Any, dict[str, Part]]]:
    """Check every row of a manifest, and then give each one's id and sound."""
    problems, layout, find = Problems("the rows"), Layout(Origin(str(path))), FileFinder(path.parent, SUFFIXES)

    def sound(row: Mapping[str, Any]) -> Any:
        return find(row["audio"]) if isinstance(row["audio"], str) else row["audio"]

    def rows() -> Records:
        return manifest_rows(path, path.parent, {"text": None}, False, layout, problems)

    for place, row in rows():
        if reason := sound_problem(lambda: sound(row), row["part"]):  # noqa: B023 - It is called at once.
            problems.add(BAD_SOUND, layout.origin.at(place), f"{row['audio']!s:.120}: {reason}")
    problems.raise_if_any(None)
    return ((row["id"], {"audio": Part(sound(row), *row["part"] or ())}) for _, row in rows())
