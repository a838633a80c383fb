"""The `example.py` that comes with each export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from framework.utils.files import write_text


def write_example(template: str, values: Mapping[str, Any], folder: Path) -> None:
    """`template` is a path within the package. No value may hold a user's text, which stays in the JSON files."""
    scripts = Environment(
        loader=PackageLoader("framework", "."), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    write_text(folder / "example.py", scripts.get_template(template).render(values).rstrip() + "\n")
