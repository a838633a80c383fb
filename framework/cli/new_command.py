"""`lockstep new NAME`"""

import argparse
import importlib.util
import keyword
import shlex
from pathlib import Path
from string import Template

from framework.errors import ConfigError
from framework.utils.files import filling

_TEMPLATE = Path(__file__).with_name("project_template")


def run(options: argparse.Namespace) -> None:
    folder = Path(options.name).expanduser()
    name = folder.name
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ConfigError(f"'{name}' cannot be a Python package's name. Use letters, digits and _, as in my_project.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} already exists. Choose another name.")
    if (spec := importlib.util.find_spec(name)) and spec.origin:
        raise ConfigError(f"'{name}' is the name of an installed module, which would hide the project. Choose another.")
    with filling(folder.absolute()) as partial:
        for template in _TEMPLATE.rglob("*.template"):
            target = partial / template.relative_to(_TEMPLATE).with_suffix("")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(Template(template.read_text(encoding="utf-8")).substitute(name=name), encoding="utf-8")
    print(f"Wrote {folder}/parts.py and {folder}/configs/base.yaml. To train it:")
    print(f"  train config={shlex.quote(str(folder / 'configs' / 'base.yaml'))}")
