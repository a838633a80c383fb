"""`lockstep infer RUN --image ... --text ...`"""

import argparse
from typing import Any

from framework.utils.files import to_json
from framework.utils.imports import heavy_imports

_TOP = 5


def run(options: argparse.Namespace) -> None:
    with heavy_imports():
        import torch

        from framework.inference.model import load_model
        from framework.targets.kinds import info_of, kind_of

    model = load_model(options.run, device=options.device, trust=options.trust, user_dir=options.user_dir)
    inputs = {name: value for name in ("image", "text", "features") if (value := getattr(options, name)) is not None}
    row: dict[str, Any] = model.predict(options.task, **inputs)
    if "prediction" in row:  # Thousands of scores would bury the answer.
        chances = kind_of(info_of(model.info, options.task)).probabilities(torch.tensor([row.pop("scores")]))
        best = sorted(chances, key=lambda name: -float(chances[name]))[:_TOP]
        row["top"] = {name: round(float(chances[name]), 4) for name in best}
    if "similarity" in row:
        row = {name: value for name, value in row.items() if not name.endswith("_embeds")}
    print(to_json(row))
