"""Opening what format 1 stored. This is the only code that knows of it.

Format 1 left defaults out. Here they are filled in from format_1.yaml, so that today's defaults move no stored run.
"""

import functools
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from framework.config import run_hash
from framework.config.default_arguments import components_in, left_out, with_values
from framework.utils.files import FORMAT_VERSION
from framework.utils.secrets import masked_word

_TABLE = Path(__file__).with_name("format_1.yaml")
_RELEASE = "0.1.0"
_SCHEDULERS = ("torch.optim.lr_scheduler.", "torch.optim.swa_utils.", "timm.scheduler.")
_WITH_CLASSES_SECOND = ("torch.nn.CrossEntropyLoss", "torch.nn.NLLLoss")


def implied_settings() -> dict[str, Any]:
    """The value that format 1 had for each plain key, by dotted key."""
    return dict(_table()["settings"])


def renamed_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, today's word for each of the nested `values` that has come to mean something else."""
    return {"training.tf32": "convolutions"} if run_hash.flatten(values).get("training.tf32") == "auto" else {}


def implied_arguments(values: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, what format 1 meant by each argument that the components in nested `values` leave out.

    An old behaviour that depends on more than a component's class is added here.
    """
    implied = left_out(values, injected_names(record), lambda target: _table()["arguments"].get(target, {}))
    components = dict(components_in(values))
    for key, spec in components.items():
        if key.endswith("scheduler") and "interval" not in spec and str(spec["_target_"]).startswith(_SCHEDULERS):
            implied[f"{key}.interval"] = "update"
        if key == "model" and isinstance(lora := spec.get("lora"), Mapping) and "all-linear" in lora.values():
            implied["model.lora.target_parameters"] = None  # Fused experts got no adapters.
    if any(spec["_target_"] in _WITH_CLASSES_SECOND for spec in components.values()):  # They told the metric its axis.
        implied = {key: value for key, value in implied.items() if not fnmatch(key, "metrics.*.class_dim")}
    return implied


def injected_names(record: Mapping[str, Any]) -> Collection[str]:
    """The arguments that a run's data or pretrained checkpoints gave, so that no default applied."""
    info = record.get("info") or {}
    tasks = info["tasks"].values() if isinstance(info.get("tasks"), dict) else ()
    decided = [own.get("arguments", {}) for own in (record.get("pretrained") or {}).values()]
    return {name for names in (info, *tasks, *decided) if isinstance(names, dict) for name in names}


def unused_metrics(record: Mapping[str, Any]) -> list[str]:
    """The names of a format-1 run's accuracies on real numbers. It left them out, and today they are refused."""
    if not (record.get("info") or {}).get("real_targets"):
        return []
    metrics = with_values({}, record["settings"]).get("metrics", {})
    return [
        name
        for name, spec in metrics.items()
        if spec["_target_"] == "framework.metrics.Accuracy" and spec.get("target_key", "targets") == "targets"
    ]


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return run.json, or a trial of a sweep's ledger, in today's format."""
    if record.get("format_version") != 1:
        return record
    unused = tuple(f"metrics.{name}." for name in unused_metrics(record))
    used = {key: value for key, value in record["settings"].items() if not key.startswith(unused)}
    settings = run_hash.comparable(used)
    if "update_rule._target_" not in settings:
        settings["update_rule"] = None
    filled = {key: value for key, value in implied_settings().items() if key not in settings}
    filled |= {key: value for key, value in _table()["now_auto"].items() if (key, value) in settings.items()}
    filled |= implied_arguments(with_values({}, settings), record)
    if "starts" in record:
        starts = [start | {"command": list(map(masked_word, start["command"]))} for start in record["starts"]]
        record = record | {"starts": starts}
    return record | {
        "format_version": FORMAT_VERSION,
        "release": _RELEASE,
        "settings": settings,
        "filled": run_hash.comparable(filled),
        "settings_digest": run_hash.digest(record["settings"]),
    }


def upgraded_model(description: dict[str, Any]) -> dict[str, Any]:
    """Return model.json in today's format."""
    if description.get("format_version") != 1:
        return description
    specs = {key: description.get(key) for key in ("model", "processors")}
    upgraded = description | {"format_version": FORMAT_VERSION, "defaulted": implied_arguments(specs, description)}
    if isinstance(generation := description.get("generation"), dict):
        upgraded["generation"] = with_values({}, implied_settings())["generation"] | generation
    info, processors = description.get("info") or {}, description["processors"]
    if isinstance(parts := info.get("tasks"), dict) and parts:
        upgraded["task"] = {name: _implied_task(own, processors.get(name, {})) for name, own in parts.items()}
    else:
        upgraded["task"] = _implied_task(info, processors)
    bases = (description.get("base_models") or {}).items()
    upgraded["base_models"] = {path: own | {"key": f"model.{path}".rstrip(".")} for path, own in bases}
    return upgraded


def _implied_task(info: Mapping[str, Any], processors: Mapping[str, Any]) -> dict[str, str]:
    """Format 1 saved no task. Its processors and targets show which of the first tasks it was."""
    # A project's subclass has another name, and may not be imported here. It saved what the shipped processor saves.
    text, row = processors.get("text", {}), processors.get("row", {})
    if text.get("_target_") == "framework.data.ChatProcessor" or {"seq2seq", "continues"} <= text.keys():
        return {"_target_": "framework.tasks.TextGeneration"}
    columns = row.get("columns") if isinstance(row.get("columns"), list) else []
    has_columns = columns and all(isinstance(own, dict) and {"name", "kind"} <= own.keys() for own in columns)
    inputs = "Tabular" if row.get("_target_") == "framework.data.TableProcessor" or has_columns else ""
    return {"_target_": f"framework.tasks.{inputs}{'Regression' if info.get('real_targets') else 'Classification'}"}


def upgraded_state(state: dict[str, Any], data_facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state in today's format, given today's `data_facts`. Only format 1 has `last_rate`."""
    if "last_rate" not in state["progress"]:
        return state
    progress, facts = dict(state["progress"]), dict(state["data_facts"])
    lacking: dict[str, Any] = {"switches": {"requires_grad": {}, "training": {}}, "attributes": {}, "on_host": {}}
    lacking["rates"] = {"lr": progress.pop("last_rate")}
    if isinstance(facts.get("tasks"), dict):  # The first mixtures did not note which tasks have real targets.
        real = {task for task, info in data_facts.get("tasks", {}).items() if info.get("real_targets")}
        facts["tasks"] = {
            task: info | {"real_targets": True} if task in real else info for task, info in facts["tasks"].items()
        }
    return lacking | state | {"progress": progress, "data_facts": facts}


def upgraded_ledger(ledger: dict[str, Any]) -> dict[str, Any]:
    """Return sweep.json in today's format."""
    if ledger.get("format_version") != 1 or not isinstance(ledger.get("trials"), list):
        return ledger
    trials = [upgraded_record(trial | {"format_version": 1}) for trial in ledger["trials"]]
    return ledger | {"format_version": FORMAT_VERSION, "trials": trials}


@functools.cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = yaml.safe_load(_TABLE.read_bytes())
    return table
