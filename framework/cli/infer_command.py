"""`lockstep infer RUN --image ... --text ...`"""

import argparse
from typing import Any

from framework.config.composition.overrides import parse_overrides
from framework.errors import ConfigError
from framework.utils.files import to_json
from framework.utils.imports import heavy_imports

_TOP = 5


def run(options: argparse.Namespace) -> None:
    with heavy_imports():
        import torch

        from framework.inference.model import load_model
        from framework.targets.kinds import info_of, kind_of

    model = load_model(
        options.run, device=options.device, trust=options.trust, user_dir=options.user_dir, base=options.base
    )
    inputs = {"features": options.features} if options.features is not None else {}
    for name in ("image", "text"):
        if len(given := getattr(options, name) or []) > 1 and (name == "text" or not model._generation):
            raise ConfigError(f"--{name} is given {len(given)} times, and the model takes one.")
        inputs |= {name: given if len(given) > 1 else given[0]} if given else {}
    row: dict[str, Any] = model.predict_batch([inputs], options.task, _generation(options.overrides))[0]
    if "prediction" in row:  # Thousands of scores would bury the answer.
        chances = kind_of(info_of(model.info, options.task)).probabilities(torch.tensor([row.pop("scores")]))
        best = sorted(chances, key=lambda name: -float(chances[name]))[:_TOP]
        row["top"] = {name: round(float(chances[name]), 4) for name in best}
    if "similarity" in row:
        row = {name: value for name, value in row.items() if not name.endswith("_embeds")}
    print(to_json(row))


def _generation(overrides: list[str]) -> dict[str, Any]:
    parsed = parse_overrides(overrides)
    for override in (override for override in parsed if override.path[:-1] != ("generation",)):
        raise ConfigError(f"{override.key}: only keys under generation can be set here, as in generation.num_beams=4.")
    return {override.path[-1]: override.value for override in parsed}
