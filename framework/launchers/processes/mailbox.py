"""The files through which a launcher and its workers talk."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from framework.config.resolved import Config
from framework.errors import Failure
from framework.run_folder.result import Result
from framework.utils.files import read_json, write_text


@dataclass(frozen=True)
class Mailbox:
    """Python's own JSON is used throughout, because it keeps infinity and NaN."""

    folder: Path

    def write_config(self, config: Config) -> None:
        write_text(self.folder / "config.json", json.dumps(config.model_dump()))

    def read_config(self) -> Config:
        return Config.model_validate(read_json(self.folder / "config.json"))

    def write(self, kind: str, slot: int | str, content: dict[str, Any]) -> None:
        write_text(self.folder / f"{kind}-{slot}.json", json.dumps(content))

    def read(self, kind: str, slot: int | str) -> dict[str, Any]:
        """Empty until it has been written."""
        return read_json(self.folder / f"{kind}-{slot}.json")

    def read_all(self, kind: str) -> list[dict[str, Any]]:
        """The oldest first."""
        return [read_json(path) for path in sorted(self.folder.glob(f"{kind}-*.json"), key=os.path.getmtime)]

    def write_outcome(self, slot: int | str, outcome: Result | Failure) -> None:
        if isinstance(outcome, Failure):
            self.write("outcome", slot, {"failure": asdict(outcome)})
        else:
            self.write("outcome", slot, {"result": outcome, "save_dir": str(outcome.save_dir)})
