"""A job spec is a trial as a job gets it: a file with the composed config, so that no value passes through a shell.

Run as a module, this is the trial's process.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any, TextIO

from framework.config.default_arguments import with_values
from framework.config.resolved import Config
from framework.config.secret_values import find_secrets, restored, variables_in
from framework.run_folder.status import now
from framework.utils.commands import exit_code_of
from framework.utils.files import read_json, write_text
from framework.utils.imports import heavy_imports


def write_job_spec(path: Path, config: dict[str, Any], import_path: list[str]) -> None:
    write_text(path, json.dumps({"config": config, "import_path": import_path}))


def command_for(job_spec: Path, more_path: str = "") -> tuple[list[str], dict[str, str]]:
    """The command, and the variables that make it import from the trial's snapshot."""
    path = os.pathsep.join(filter(None, [*read_json(job_spec)["import_path"], more_path]))
    return [sys.executable, "-P", "-m", __spec__.name, str(job_spec)], {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def begin_output(path: Path, heading: str) -> TextIO:
    """The heading parts this attempt's output from the last one's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    output = path.open("a", encoding="utf-8", buffering=1)
    output.write(f"=== {now()} {heading}\n")
    return output


def without_secret_values(config: Config) -> dict[str, Any]:
    """The config for a job spec. The trial reads each secret from its variable."""
    stored = {key: secret.stored for key, secret in config.secrets.items()}
    return config.model_dump() | {"settings": config.masked_settings.model_dump(), "secrets": stored}


def read_config(job_spec: Path) -> Config:
    content = read_json(job_spec)["config"]
    stored = content.get("secrets", {})
    settings = with_values(content["settings"], {key: restored(key, text) for key, text in stored.items()})
    secrets = find_secrets(settings, variables_in(" ".join(stored.values())))
    return Config.model_validate(content | {"settings": settings, "secrets": secrets, "started_at": time.time()})


def _run(job_spec: Path) -> None:
    config = read_config(job_spec)
    with heavy_imports():
        from framework.launchers.start import start_as_command

    start_as_command(config)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: _run(Path(sys.argv[1]))))
