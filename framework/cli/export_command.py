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
        from framework.inference.export.graph import FILES, save_graph
        from framework.inference.export.hugging_face import save_for_hugging_face
        from framework.inference.model import load_model

    model = load_model(options.run, trust=options.trust, user_dir=options.user_dir, base=options.base)
    with filling(folder) as partial:
        if options.format in FILES:
            gap, from_raw = save_graph(model, options.format, options.task, partial)
            print(f"At batch sizes 1, 2 and 7, its outputs differ from the model's by {gap:.1e} of their size.")
            if from_raw:
                print("From raw input, its example.py answers as predict does.")
        else:
            entry = save_for_hugging_face(model, options.format, options.task, partial)
            print(f"From raw input, {entry} answers as predict does. Its example.py shows the call.")
    print(f"Wrote {folder}")
