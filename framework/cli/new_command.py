"""`lockstep new NAME [--task]`"""

import argparse
import importlib.util
import json
import keyword
import random
import shlex
from pathlib import Path
from string import Template

from framework.errors import ConfigError
from framework.utils.files import filling

_THINGS, _SENTENCES = (
    ("lamp", "red chair", "book", "kettle"),
    ("A {} for {} euros", "The {} costs {}", "{1} buys a {0}"),
)


def run(options: argparse.Namespace) -> None:
    folder = Path(options.name).expanduser()
    name = folder.name
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ConfigError(f"'{name}' cannot be a Python package's name. Use letters, digits and _, as in my_project.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} already exists. Choose another name.")
    if (spec := importlib.util.find_spec(name)) and spec.origin:
        raise ConfigError(f"'{name}' is the name of an installed module, which would hide the project. Choose another.")
    templates = Path(__file__).with_name("task_template" if options.task else "project_template")
    with filling(folder.absolute()) as partial:
        for template in templates.rglob("*.template"):
            target = partial / str(template.relative_to(templates).with_suffix("")).replace("NAME", name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(Template(template.read_text(encoding="utf-8")).substitute(name=name), encoding="utf-8")
        if options.task:
            (partial / "rows.jsonl").write_text(_example_rows())
    if options.task:
        print(f"Wrote {folder}/task.py, {folder}/rows.jsonl and {folder}/configs/task/{name}.yaml. To train it:")
        words = [f"task={name}", f"env.user_dir={_quoted(folder)}", f"dataset.train={_quoted(folder / 'rows.jsonl')}"]
        print(f"  train {shlex.join(words)}")
    else:
        print(f"Wrote {folder}/parts.py and {folder}/configs/base.yaml. To train it:")
        print(f"  train config={shlex.quote(str(folder / 'configs' / 'base.yaml'))}")


def _quoted(path: Path) -> str:
    """An override needs quotes of its own around a path with unusual characters."""
    return (
        str(path)
        if shlex.quote(str(path)) == str(path) and "," not in str(path)
        else json.dumps(str(path), ensure_ascii=False)
    )


def _example_rows() -> str:
    draw = random.Random(0)
    prices = draw.sample(range(1, 1000), 200)
    texts = [draw.choice(_SENTENCES).format(draw.choice(_THINGS), price) for price in prices]
    return "".join(
        json.dumps({"text": text, "answer": str(price)}) + "\n" for text, price in zip(texts, prices, strict=True)
    )
