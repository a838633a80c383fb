"""The pages of the reference."""

import io
import os
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

from framework import cli
from framework.cli import lockstep, train
from framework.cli.list_command import description_of
from framework.config import projects
from framework.config.yaml_file import read_yaml
from framework.public import PUBLIC
from tools.reference.markdown import table
from tools.reference.names import entry
from tools.reference.settings import settings_tables

DOCS = Path(__file__).resolve().parents[2] / "docs"
TITLES = {
    "framework": "Python functions and protocols",
    "framework.data": "Datasets, processors and batch transforms",
    "framework.models": "Models, encoders and heads",
    "framework.tasks": "Task classes",
    "framework.losses": "Losses",
    "framework.metrics": "Metrics",
    "framework.rules": "Update rules",
    "framework.rewards": "Rewards",
    "framework.lightning": "Saved Lightning modules",
    "framework.optim": "Schedulers",
    "framework.training": "Callbacks and loggers",
    "framework.distributed": "Backends",
    "framework.launchers": "Launchers",
}
# The keys of an entry that Lockstep reads itself, and so no signature shows.
MORE_KEYS = {
    "framework.models": "Each model with pretrained weights also takes [`lora`](../lora.md).",
    "framework.losses": "Each loss also takes a `weight` and, in a mixture, `for_task`.",
    "framework.metrics": "Each metric also takes `output_key`, `target_key`, `from_logits` and `for_task`.",
    "framework.rewards": "Each reward also takes a `weight`.",
    "framework.optim": "Each scheduler also takes an `interval`, which is `update` or `epoch`.",
}
NOTICE = "<!-- `make docs` writes this page from the source. Change it there. -->"
INTRODUCTION = """\
These pages list every key, command and Python name. Only what they and the manual name is public. Everything else,
and every other module path, may change from one release to the next."""
COMPONENTS = """\
Each name is a `_target_`, and its arguments are the keys beside it. An argument with no default must be given,
unless its meaning says that something fills it in."""
SETTINGS = """\
An experiment file lies over these defaults, and the command line lies over both. A component is a `_target_` and its
constructor's arguments, as [Configs](../config.md) explains."""


def pages() -> dict[str, str]:
    """Return each page's text, by its path below docs/."""
    bodies = {"settings": ("Config keys", [SETTINGS, *settings_tables()]), "commands": ("Commands", [*_commands()])}
    options = _options_by_target()
    for module, names in PUBLIC.items():
        is_top = module == "framework"
        entries = [
            entry(f"{module}.{name}", getattr(import_module(module), name), options[f"{module}.{name}"], is_top)
            for name in names
        ]
        stem = "python" if is_top else module.rpartition(".")[2]
        bodies[stem] = (
            TITLES[module],
            entries if is_top else [f"{COMPONENTS} {MORE_KEYS.get(module, '')}".strip(), *entries],
        )
    links = "\n".join(f"- [{title}](reference/{stem}.md)" for stem, (title, _) in bodies.items())
    found = {f"reference/{stem}.md": body for stem, body in bodies.items()}
    found["reference.md"] = "Reference", [INTRODUCTION, links, "## Shipped experiments", _experiments()]
    return {name: "\n\n".join([f"# {title}", NOTICE, *parts]) + "\n" for name, (title, parts) in found.items()}


def _options_by_target() -> dict[str, list[str]]:
    """Return the choices, such as `model=mlp`, whose file names each class at its top or as one of its entries."""
    root, options = projects.DEFAULTS.parent, defaultdict(list)
    for file in sorted(root.glob("*/**/*.yaml")):
        content = read_yaml(file).content
        for spec in [content] if "_target_" in content else content.values():
            if isinstance(spec, dict) and "_target_" in spec:
                options[spec["_target_"]].append(f"{file.parent.relative_to(root)}={file.stem}")
    return options


def _commands() -> Iterator[str]:
    yield f"## train\n\n{_help(train.main)}"
    for module in pkgutil.iter_modules(cli.__path__):
        if module.name.endswith("_command"):
            name = module.name.removesuffix("_command").replace("_", "-")
            yield f"## lockstep {name}\n\n{_help(lockstep.main, name)}"


def _help(main: Callable[[list[str]], int], *words: str) -> str:
    with redirect_stdout(io.StringIO()) as output, mock.patch.dict(os.environ, COLUMNS="110"), suppress(SystemExit):
        main([*words, "--help"])
    return f"```text\n{output.getvalue()}```"


def _experiments() -> str:
    rows = [
        (f"`{name}`", f"`projects/{project.name}`", description_of(file))
        for project in projects.shipped_projects()
        for name, file in projects.yaml_files(project / "configs").items()
    ]
    return table(("`config=`", "Folder", "What it does"), rows)
