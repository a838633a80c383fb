"""`lockstep infer RUN --image ... --text ...`"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.cli.generation_keys import generation_keys
from framework.contracts import Column
from framework.errors import ConfigError
from framework.utils.files import to_json
from framework.utils.imports import heavy_imports


def run(options: argparse.Namespace) -> None:
    with heavy_imports():
        from framework.inference.files import predict_file
        from framework.inference.model import load_model
        from framework.targets.outputs import rows_of, with_inline_pictures

    model = load_model(
        options.run, device=options.device, trust=options.trust, user_dir=options.user_dir, base=options.base
    ).for_task(options.task)
    inputs, generation = _inputs(options, model.task.inputs), generation_keys(options.overrides)
    if options.file and inputs:
        raise ConfigError("--file holds all inputs. Give no others.")
    rows = (
        predict_file(model, Path(options.file), generation)
        if options.file
        else model.predict_batch([inputs], generation=generation)
    )
    for row in rows:
        (shown,) = rows_of(model.task.present({name: [value] for name, value in row.items()}, "terminal"))
        print(to_json(with_inline_pictures(shown)))


def _inputs(options: argparse.Namespace, columns: Mapping[str, Column]) -> dict[str, Any]:
    """The values of a flag such as --text fill the task's columns of that kind, in their order."""
    inputs = {} if options.features is None else {"features": options.features}
    for kind in ("image", "text", "audio", "video"):
        given = [] if (value := getattr(options, kind)) is None else value if isinstance(value, list) else [value]
        names = [name for name, column in columns.items() if column.kind == kind]
        lists = [name for name, column in columns.items() if column.kind == f"{kind}s"]
        if given and lists and len(given) != len(names):
            inputs[lists[0]] = given
        elif given and len(names) > 1 and len(given) != len(names):
            times = "twice" if len(names) == 2 else f"{len(names)} times"
            raise ConfigError(f"The model reads {' and '.join(names)}. Give --{kind} {times}, in that order.")
        elif len(given) > 1 and len(names) < 2:
            raise ConfigError(f"--{kind} is given {len(given)} times, and the model takes one.")
        else:
            inputs |= dict(zip(names or [kind], given, strict=False))
    try:
        return inputs | json.loads(options.row or "{}")
    except (ValueError, TypeError, RecursionError):
        raise ConfigError("""--row takes a JSON object, as in --row '{"year": 2010, "make": "Audi"}'.""") from None
