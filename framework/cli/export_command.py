"""`lockstep export RUN --format ... --to FOLDER`"""

import argparse
from pathlib import Path

from framework.utils.imports import heavy_imports


def run(options: argparse.Namespace) -> None:
    with heavy_imports():
        from framework.inference.export import export, refuse_taken
        from framework.inference.model import load_model

    refuse_taken(folder := Path(options.to).expanduser().absolute())
    model = load_model(options.run, trust=options.trust, user_dir=options.user_dir, base=options.base)
    export(model, options.format, folder)
    print(f"Wrote {folder}")
