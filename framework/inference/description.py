"""Reading a saved model's model.json."""

from pathlib import Path
from typing import Any

from framework.config.default_arguments import with_changed_defaults
from framework.config.migration import upgraded_model
from framework.errors import DataError
from framework.utils.files import read_json


def read_description(file: Path) -> dict[str, Any]:
    """In today's format, with each argument whose default has changed since the model was saved."""
    saved = read_json(file)
    try:
        saved = upgraded_model(saved)
        specs = {key: saved[key] for key in ("model", "processors") if key in saved}
        return saved | with_changed_defaults(specs, saved.get("defaulted", {}))
    except RecursionError:
        raise DataError(f"{file} is nested too deeply to be a model.") from None
    except (TypeError, AttributeError, LookupError, ValueError) as cause:
        raise DataError(f"{file} does not describe a model ({cause!s:.200}). Copy it again.") from cause
