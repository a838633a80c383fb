"""`lockstep infer RUN --image ... --text ...`"""

import argparse
import json
from pathlib import Path
from typing import Any

from framework.cli.generation_keys import generation_keys
from framework.errors import ConfigError
from framework.utils.files import to_json
from framework.utils.imports import heavy_imports

_TOP = 5


def run(options: argparse.Namespace) -> None:
    with heavy_imports():
        from framework.inference.model import load_model
        from framework.tasks.common.text_pairs import reads_pairs
        from framework.tasks.tabular.prediction_files import predict_file

    model = load_model(
        options.run, device=options.device, trust=options.trust, user_dir=options.user_dir, base=options.base
    )
    inputs = _inputs(options, bool(model._generation), reads_pairs(model._processors_of(options.task)))
    generation = generation_keys(options.overrides)
    if options.file and inputs:
        raise ConfigError("--file holds all inputs. Give no others.")
    rows = (
        predict_file(model, Path(options.file), options.task)
        if options.file
        else model.predict_batch([inputs], options.task, generation)
    )
    for row in rows:
        print(to_json(_shortened(row, model.info, options.task)))


def _inputs(options: argparse.Namespace, writes: bool, takes_pairs: bool) -> dict[str, Any]:
    inputs = {name: value for name in ("features", "audio") if (value := getattr(options, name)) is not None}
    for name in ("image", "text"):
        given = getattr(options, name) or []
        if name == "text" and takes_pairs and given:
            if len(given) != 2:
                raise ConfigError("The model was trained on pairs of texts. Give --text twice.")
            inputs["text_pair"] = given.pop()
        if len(given) > 1 and (name == "text" or not writes):
            raise ConfigError(f"--{name} is given {len(given)} times, and the model takes one.")
        inputs |= {name: given if len(given) > 1 else given[0]} if given else {}
    try:
        return inputs | json.loads(options.row or "{}")
    except (ValueError, TypeError, RecursionError):
        raise ConfigError("""--row takes a JSON object, as in --row '{"year": 2010, "make": "Audi"}'.""") from None


def _shortened(row: dict[str, Any], info: Any, task: str | None) -> dict[str, Any]:
    import torch

    from framework.targets.kinds import info_of, kind_of

    if (own := info_of(info, task)).get("real_targets") and "target_names" in own:
        row.pop("scores", None)
    elif "prediction" in row:  # Thousands of scores would bury the answer.
        chances = kind_of(own).probabilities(torch.tensor([row.pop("scores")]))
        best = sorted(chances, key=lambda name: -float(chances[name]))[:_TOP]
        row["top"] = {name: round(float(chances[name]), 4) for name in best}
    return {name: value for name, value in row.items() if "similarity" not in row or not name.endswith("_embeds")}
