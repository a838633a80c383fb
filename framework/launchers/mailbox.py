"""The files through which a launcher and its workers talk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.config.resolved import Config
from framework.files import read_json, write_text


@dataclass(frozen=True)
class Mailbox:
    """Python's own JSON is used throughout, because it keeps infinity and NaN."""

    folder: Path

    def write_config(self, config: Config) -> None:
        write_text(self.folder / "config.json", json.dumps(config.model_dump()))

    def read_config(self) -> Config:
        return Config.model_validate(read_json(self.folder / "config.json"))

    def write(self, kind: str, local_rank: int, content: dict[str, Any]) -> None:
        write_text(self.folder / f"{kind}-{local_rank}.json", json.dumps(content))

    def read(self, kind: str, local_rank: int) -> dict[str, Any]:
        """Empty until it has been written."""
        return read_json(self.folder / f"{kind}-{local_rank}.json")
