"""A sweep's folder, and the ledger in it: which trials there are, and which job each was given to."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

import framework
from framework.config.migration import upgraded_ledger
from framework.errors import ConfigError, DataError, abridge
from framework.utils.files import FORMAT_VERSION, SWEEP_FILE, RunFolder, read_json, write_text

State = Literal["new", "queued", "running", "finished", "pruned", "failed", "interrupted", "cancelled"]


class Ranking(BaseModel):
    metric: str = "loss"
    maximise: bool = False


class Trial(BaseModel):
    name: str
    values: dict[str, Any]  # From the grid.
    settings: dict[str, Any]
    release: str = framework.__version__  # The one whose shipped values `settings` holds.
    filled: dict[str, Any] = {}  # What an earlier release left to its defaults.
    state: State = "new"  # As last seen. The run folder and the queue know better.
    cause: str | None = None
    code: str | None = None  # Its snapshot.
    slurm_job: str | None = None
    runner: str | None = None  # The process that has it, if SLURM does not.
    submitted_at: str | None = None
    study: str | None = None  # A pruner compares the trials that share it.


class Ledger(BaseModel):
    format_version: int = FORMAT_VERSION
    token: str = Field(default_factory=lambda: uuid.uuid4().hex[:8])  # In its jobs' names, and in no others.
    ranking: Ranking = Ranking()
    trials: list[Trial] = []
    draws: dict[str, list[dict[str, Any]]] = {}  # What a sampler has chosen, by a digest of what it searches.
    sampler: str | None = None  # The process that draws more.

    @property
    def job_name(self) -> str:
        return f"lockstep-{self.token}"


class SweepFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().resolve()
        self.ledger = self.root / SWEEP_FILE
        self.choices = self.root / "choices.json"
        self.code = self.root / "code"
        self.slurm = self.root / "slurm"
        self.tensorboard = self.root / "tensorboard"
        self.live = self.root / ".live"

    def run(self, trial: Trial) -> RunFolder:
        return RunFolder(self.root / "trials" / trial.name)

    def job_spec(self, trial: Trial) -> Path:
        """Name the file that holds all that a job needs to run the trial."""
        return self.root / "orders" / f"{trial.name}.json"

    def output(self, trial: Trial) -> Path:
        return self.root / "output" / f"{trial.name}.log"

    def runner(self, name: str) -> RunFolder:
        return RunFolder(self.live / name)

    def read(self) -> Ledger:
        try:
            return Ledger.model_validate(upgraded_ledger(read_json(self.ledger)))
        except ValidationError as error:
            problem = error.errors()[0]
            raise DataError(f"{self.ledger} is damaged ({problem['loc']}: {problem['msg']}). Restore it.") from None

    @contextmanager
    def editing(self) -> Iterator[Ledger]:
        """Let one process at a time edit the ledger. It is saved after an error too, since jobs may be queued."""
        self._refuse_foreign_files()
        try:
            self.live.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.root}: {error.strerror}. Name another --folder.") from None
        with FileLock(self.live / "ledger.lock"):
            ledger = self.read()
            if not self.ledger.exists():
                self.write(ledger)
            try:
                yield ledger
            finally:
                self.write(ledger)

    def write(self, ledger: Ledger) -> None:
        write_text(self.ledger, json.dumps(ledger.model_dump(), ensure_ascii=False))  # Python's JSON keeps infinity.

    def _refuse_foreign_files(self) -> None:
        owned = (
            "trials",
            "orders",
            "output",
            "code",
            "slurm",
            "tensorboard",
            "choices.json",
            "results.csv",
            "results.json",
            "run.json",
        )
        taken = [name for name in owned if (self.root / name).exists()]
        if taken and not self.ledger.exists():
            raise ConfigError(f"{self.root} is not a sweep's folder, and has its own {abridge(taken)}. Name another.")


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def label(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={text_of(value)}" for key, value in values.items())
