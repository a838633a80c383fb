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
        from framework.targets.decoding import info_of, names_or_numbers, probabilities

    model = load_model(options.run, device=options.device, trust=options.trust, user_dir=options.user_dir)
    inputs = {name: value for name in ("image", "text", "features") if (value := getattr(options, name)) is not None}
    row: dict[str, Any] = model.predict(options.task, **inputs)
    if "prediction" in row:  # Thousands of scores would bury the answer.
        info, scores = info_of(model.info, options.task), torch.tensor(row.pop("scores"))
        names = names_or_numbers(info, len(scores))
        chances, best = probabilities(scores, info).topk(min(_TOP, len(scores)))
        row["top"] = {
            names[number]: round(chance, 4) for number, chance in zip(best.tolist(), chances.tolist(), strict=True)
        }
    if "similarity" in row:
        row = {name: value for name, value in row.items() if not name.endswith("_embeds")}
    print(to_json(row))
