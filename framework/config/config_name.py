"""An experiment as Hydra's flags name it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ConfigName:
    name: str
    path: Path | None  # --config-path
    directory: Path | None  # --config-dir

    @property
    def folders(self) -> list[Path]:
        return [folder for folder in (self.path, self.directory) if folder]

    @property
    def project(self) -> Path:
        """Give the folder in which a Hydra application's script and modules would lie."""
        folder = self.folders[0]
        return folder.parent if folder.name in ("conf", "config", "configs") else folder
