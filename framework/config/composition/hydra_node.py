"""The `hydra:` node: what Lockstep fills in, what it honours, and what it cannot."""

import os
from typing import Any

import hydra

from framework.config.composition.composed import HYDRA, Composed
from framework.config.composition.overrides import Override
from framework.config.run_hash import flatten
from framework.config.tree import Tree, error_at

RUN_FOLDER = "<run folder>"  # Stands for it until its name, which depends on the settings, is known.
_HONOURED = ("run.dir", "searchpath", "job.name", "job.config.")
# These would change what runs. By key: the values that change nothing, and the remedy.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "job.chdir": ((False, None), "Relative paths refer to env.work_dir; use ${hydra:runtime.output_dir} for outputs."),
    "job.env_set": ((), "Set the variable in the shell, or in slurm.setup."),
    "mode": (("RUN", None), "Add -m to the command."),
    "sweeper": ((None,), "Give the values on the command line, with -m."),
    "launcher": ((None,), "Use slurm.nodes, slurm.partition and the like."),
    "callbacks": ((None,), "Use `callbacks` at the top of the config."),
}


def sets_run_dir(tree: Tree) -> bool:
    return tree.origins.get("hydra.run.dir", HYDRA) != HYDRA


def fill(composed: Composed, overrides: list[Override]) -> None:
    """What Hydra knows when it starts a job."""
    node: Any = composed.tree.values["hydra"]
    naming = node["job"]["config"]["override_dirname"]
    task = [item for item in overrides if item.path[0] != "hydra"]
    lines = sorted(item.line for item in task if item.name not in naming["exclude_keys"])
    node["overrides"]["task"] = [item.line for item in task]
    node["job"]["override_dirname"] = naming["item_sep"].join(lines).replace("=", naming["kv_sep"])
    node["job"]["config_name"] = composed.primary.path.stem
    node["job"]["name"] = "train" if node["job"]["name"] == "???" else node["job"]["name"]
    node["runtime"] |= {"cwd": os.getcwd().replace("${", r"\${"), "version": hydra.__version__}
    node["runtime"] |= {"choices": composed.choices, "output_dir": RUN_FOLDER}


def unhonoured(tree: Tree, choices: dict[str, Any], in_sweep: bool) -> list[str]:
    """Warnings for what only changes Hydra's logs and folders. The rest is an error."""
    node, ignored = tree.values.get("hydra") or {}, []
    for key, value in flatten(node).items():
        if tree.origins.get(f"hydra.{key}", HYDRA) == HYDRA or key.startswith(_HONOURED):
            continue
        refused = next((own for name, own in _REFUSED.items() if f"{key}.".startswith(f"{name}.")), None)
        if refused and value not in refused[0]:
            raise error_at(tree.origins, f"hydra.{key}", f"Lockstep cannot honour this key. Remove it. {refused[1]}")
        if not refused and (in_sweep or not key.startswith("sweep.")):
            ignored.append("hydra." + ".".join(key.split(".")[: 1 if "logging" in key else 2]))
    for name in ("launcher", "sweeper"):
        if (option := choices.get(f"hydra/{name}", "basic")) != "basic":
            message = f"Lockstep cannot use Hydra's '{option}'. {_REFUSED[name][1]}"
            raise error_at(tree.origins | {"hydra": tree.origins[""]}, f"hydra/{name}", message)
    ignored += [key for key in ("hydra/job_logging", "hydra/hydra_logging") if choices.get(key, "default") != "default"]
    advice = "Lockstep keeps its own logs"
    if in_sweep:
        advice += ", and --folder names a sweep's folder"
    return [f"{', '.join(dict.fromkeys(ignored))}: without effect. {advice}."] if ignored else []
