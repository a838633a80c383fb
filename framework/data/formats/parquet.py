"""A Parquet file, or a folder of them, as pandas and Hugging Face's datasets would show it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from framework.data.builder import SPLIT_NAMES
from framework.data.formats.cells import folded
from framework.data.formats.layout import Records
from framework.errors import abridge
from framework.utils.files import visible_files

# What is read of a file's metadata: the names of its classes, and with "all" also an index that pandas keeps there.
Metadata = Literal["all", "classes", "none"]

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 65_536, 2**24


def parts_of(path: Path) -> list[Path]:
    """Spark and others keep their own files under names that begin with an underscore."""
    if not path.is_dir():
        return [path]
    found = (file for file in visible_files(path) if file.suffix.lower() == ".parquet")
    return sorted(file for file in found if not any(part[0] == "_" for part in file.relative_to(path).parts))


def why_not_one_table(folder: Path) -> str | None:
    """A folder such as `split=test` becomes a column, and a name such as `test-0.parquet` would be lost."""
    names = {part for file in parts_of(folder) for part in file.relative_to(folder).with_suffix("").parts}
    words = {word for name in names if "=" not in name for word in folded(name).replace(".", "_").split("_")}
    if len(splits := {SPLIT_NAMES[word] for word in words & SPLIT_NAMES.keys()}) > 1:
        return f"it holds the files of several splits ({abridge(sorted(splits))}). Name each split's own file or folder"
    return None


def parquet_batches(path: Path, metadata: Metadata) -> Iterator[pa.RecordBatch]:
    from pyarrow.dataset import dataset

    partitions = {"partitioning": "hive", "partition_base_dir": str(path)} if path.is_dir() else {}
    whole = dataset(list(map(str, parts_of(path))), format="parquet", **partitions)
    fragments = list(whole.get_fragments())
    # A part with gaps may hold a column in a wider type than the first does.
    joint = pa.unify_schemas([whole.schema, *(own.physical_schema for own in fragments)], promote_options="permissive")
    for fragment in fragments:
        schema, start = fragment.physical_schema, 0
        if odd := set(schema.names) ^ set(fragments[0].physical_schema.names):
            raise pa.ArrowInvalid(f"{fragment.path} and {fragments[0].path} differ in the columns {abridge(odd)}")
        size = max(1, sum(group.total_byte_size for group in fragment.row_groups))
        rows = max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * fragment.metadata.num_rows // size))
        classes = {} if metadata == "none" else _class_names(schema)
        for batch in fragment.to_batches(joint, batch_size=rows, use_threads=False, batch_readahead=0):
            columns = {name: _readable(batch[name], classes.get(name)) for name in batch.schema.names}
            index = _range_index(schema, start, len(batch)) if metadata == "all" else {}
            start += len(batch)
            yield pa.RecordBatch.from_pydict(index | columns)


def with_class_names(records: Records, file: Path | IO[bytes]) -> Records:
    """Put the names of classes in place of their numbers, in records that were read as they are stored."""
    from pyarrow.parquet import read_schema

    try:
        classes = _class_names(read_schema(file))
    except (OSError, pa.ArrowException):  # Reading the records names the damage.
        return records
    return (
        (place, record | {name: _named(record[name], names) for name, names in classes.items() if name in record})
        for place, record in records
    )


def _readable(column: pa.Array, classes: list[str] | None) -> pa.Array:
    if classes:
        return pa.array([_named(cell, classes) for cell in column.to_pylist()])
    if pa.types.is_duration(column.type):
        ticks = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
        return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), ticks)  # Seconds.
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Hugging Face's Parquet numbers the classes, each file in its own order."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        items = {name: own[0] if isinstance(own, list) else own.get("feature", own) for name, own in features.items()}
        return {name: own["names"] for name, own in items.items() if isinstance(own.get("names"), list)}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _named(cell: Any, classes: list[str]) -> Any:
    """-1 stands for no class."""
    if isinstance(cell, list):
        return [_named(item, classes) for item in cell]
    if type(cell) is not int:
        return cell
    return classes[cell] if 0 <= cell < len(classes) else None


def _range_index(schema: pa.Schema, start: int, count: int) -> dict[str, pa.Array]:
    """pandas writes no column for an index of evenly spaced numbers. One without a name only counts the rows."""
    columns = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("name"):
            numbers = range(index["start"], index["stop"], index["step"])[start : start + count]
            if len(numbers) == count:  # The file may have been rewritten with other rows.
                columns[str(index["name"])] = pa.array(numbers, pa.int64())
    return columns
