"""Preparing a table of numbers, categories and dates, beside pandas, which only parses it.

python tools/benchmarks/tables.py [ROWS]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import framework


def sales(count: int) -> pd.DataFrame:
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(count)})
    for name, decimals in (("area", 1), ("latitude", 5), ("longitude", 5), ("tax", 3)):
        frame[name] = draw.normal(50, 20, count).round(decimals)
    frame["rooms"] = pd.Series(draw.integers(1, 9, count), dtype="Int64").mask(draw.random(count) < 0.05)
    for name, values in (("town", 500), ("kind", 6)):
        frame[name] = [f"{name}-{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in draw.integers(values, size=count)]
    frame["sold"] = pd.Timestamp("2015-01-01") + pd.to_timedelta(draw.integers(3000, size=count), "D")
    return frame.assign(price=(frame.area + frame.latitude + draw.normal(0, 20, count)).round(2))


def prepare(file: Path) -> None:
    """All that rank 0 does before the others may load: parsing, checks, splits and the columns' statistics."""
    needs: dict[str, Any] = {"row": {}, "label": {"real": True}}
    cache = str(file.parent / "cache")
    framework.data.Table(train=str(file), target="price", data_dir=cache, model_needs=needs).prepare_data()


def cpu_seconds(step: Callable[[Path], Any], file: Path) -> float:
    began = time.process_time()
    step(file)
    return time.process_time() - began


if __name__ == "__main__":
    rows = int(sys.argv[1]) if sys.argv[1:] else 300_000
    with tempfile.TemporaryDirectory() as folder:
        sales(100).to_parquet(Path(folder, "first.parquet"))
        prepare(Path(folder, "first.parquet"))  # The imports are the same for any number of rows.
        sales(rows).to_csv(Path(folder, "sales.csv"), index=False)
        sales(rows).to_parquet(Path(folder, "sales.parquet"))
        for name, peer in (("sales.csv", pd.read_csv), ("sales.parquet", pd.read_parquet)):
            ours, theirs = (cpu_seconds(step, Path(folder, name)) for step in (prepare, peer))
            print(f"{rows:,} rows of {name:14} {ours:6.2f} s of CPU; pandas parses it in {theirs:.2f} s")
