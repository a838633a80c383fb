"""What each trial asks of SLURM."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from framework.config.schema import wrong_value
from framework.errors import ConfigError, suggest
from framework.sweeps.planning import Planned

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
# Options of sbatch that the sweep sets itself, and what to use.
_TAKEN = {
    r"ntasks.*|tasks-per-node": "Tasks follow from slurm.nodes, slurm.gpus_per_node and slurm.task_per.",
    r"gpus|gpus-per-(node|task|socket)": "Use slurm.gpus_per_node.",
    r"cpus-per-task": "Use slurm.cpus_per_worker.",
    r"nodes|time|dependency|partition|account|constraint": "Use slurm.{}.",
    r"mem": "Use slurm.memory.",
    r"array": "Use at_once for a cap.",
    r"signal|requeue|no-requeue": "Use slurm.warning_seconds and slurm.max_requeues.",
    r"job-name|output|error|wait|wrap": "Leave it out.",
}


def _one_line(value: str) -> str:
    if not value.isprintable():
        raise ValueError("should be one line of text")
    return value


def _a_time(value: str) -> str:
    if not _TIME.fullmatch(value):
        raise ValueError("should be minutes, HOURS:MM:SS or DAYS-HH:MM:SS")
    return value


Text = Annotated[str, AfterValidator(_one_line)]


class SlurmOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt = 0
    cpus_per_worker: PositiveInt | None = None
    task_per: Literal["node", "worker"] = "node"
    partition: Text | None = None
    account: Text | None = None
    time: Annotated[str, AfterValidator(_a_time)] | None = None
    memory: Text | None = None
    constraint: Text | None = None
    dependency: Text | None = None
    extra: dict[str, Literal[True] | Text] = {}
    setup: list[str] = []
    max_requeues: NonNegativeInt = 20
    warning_seconds: PositiveInt = 120

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "SlurmOptions":
        try:
            options = cls.model_validate(values)
        except ValidationError as invalid:
            error = invalid.errors()[-1]
            name = str(error["loc"][0])
            if error["type"] == "extra_forbidden":
                advice = f"{suggest(name, cls.model_fields, 20)} Other options of sbatch go under slurm.extra."
                raise ConfigError(f"slurm.{name}: unknown key. {advice}") from None
            raise ConfigError(f"slurm.{name}: {wrong_value(error['msg'], error['input'])}") from None
        for name in options.flags:
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise ConfigError(f"slurm.extra: '{name}' is not the long name of an option of sbatch.")
            for pattern, advice in _TAKEN.items():
                if re.fullmatch(pattern, name):
                    raise ConfigError(f"slurm.extra.{name}: the sweep sets this itself. {advice.format(name)}")
        return options

    @property
    def flags(self) -> dict[str, Any]:
        return {name.lstrip("-").replace("_", "-"): value for name, value in self.extra.items()}

    @property
    def gpus(self) -> int:
        """Count the GPUs on each node. Some clusters give GPUs out only by `gres`, as in gpu:a100:4."""
        asked = [item.split(":") for item in str(self.flags.get("gres")).split(",")]
        return self.gpus_per_node or sum(
            int(item[-1]) if item[-1].isdecimal() else 1 for item in asked if item[0] == "gpu"
        )

    @property
    def warning(self) -> int:
        """Warn at most a quarter of the time limit ahead, or a short job would be warned as it starts."""
        return (
            min(self.warning_seconds, max(1, seconds_of(self.time) // 4))
            if self.time and seconds_of(self.time)
            else self.warning_seconds
        )

    def workers_of(self, trial: Planned) -> int:
        """Return how many workers the trial has on each node."""
        workers, gpus, settings = trial.workers, self.gpus, trial.config.settings
        shares_gpus = (settings.backend or {}).get("transport") == "gloo" and (workers or 0) > gpus
        if gpus and workers not in (None, gpus) and not shares_gpus:
            message = (
                f"is {workers}, and the job has {gpus} GPUs a node. Each worker needs one GPU: leave this key out."
            )
            raise trial.config.error("launcher.nproc_per_node", message)
        if gpus and settings.training.device == "cpu":
            raise trial.config.error("training.device", "is cpu, so the job's GPUs would idle. Set it to auto.")
        return workers or gpus or 1

    def tasks_per_node(self, workers: int) -> int:
        return workers if self.task_per == "worker" else 1

    def cpus_per_task(self, workers: int) -> int:
        """A worker on a GPU needs cores for its loaders."""
        return (self.cpus_per_worker or (4 if self.gpus else 1)) * workers // self.tasks_per_node(workers)

    def srun(self, workers: int) -> list[str]:
        tasks = self.tasks_per_node(workers)
        shape = [f"--nodes={self.nodes}", f"--ntasks={self.nodes * tasks}", f"--ntasks-per-node={tasks}"]
        # Ranks that have met end together, once they have saved. --wait ends those whose peer failed before that.
        return ["srun", *shape, "--kill-on-bad-exit=0", "--wait=120", "--export=ALL"]


def seconds_of(time: str) -> int:
    match = _TIME.fullmatch(time)
    assert match
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    return 86400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))
