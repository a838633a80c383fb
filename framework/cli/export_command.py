"""`lockstep export RUN --format ... --to FOLDER`"""

import argparse
from pathlib import Path

from framework.errors import ConfigError
from framework.utils.files import filling
from framework.utils.imports import heavy_imports


def run(options: argparse.Namespace) -> None:
    folder = Path(options.to).expanduser().absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is no empty folder. Name another with --to.")
    with heavy_imports():
        from framework.inference.export.formats import export
        from framework.inference.model import load_model

    model = load_model(options.run, trust=options.trust, user_dir=options.user_dir, base=options.base)
    with filling(folder) as partial:
        print(export(model, options.format, options.task, partial))
    print(f"Wrote {folder}")
