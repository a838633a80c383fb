"""An update rule's state. It lives in checkpoints alone, so that a teacher stays out of `model/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.checkpoint.format import SavedState, put_on
from framework.checkpoint.store import CheckpointStore
from framework.checkpoint.tensors_only import readable
from framework.checkpoint.weights import below, load_into
from framework.contracts import implements
from framework.errors import SettingError
from framework.utils.files import MODEL_FILE, RunFolder, read_json

Spec = Mapping[str, Any] | None


def rule_state(rule: Any, spec: Spec) -> dict[str, Any]:
    """Return what a checkpoint holds of an update rule. If it is a module, its state is among the weights."""
    has_own = implements(rule, "state_dict") and not isinstance(rule, nn.Module)
    return {"spec": spec, "state": rule.state_dict() if has_own else None}


def restore_rule(rule: Any, spec: Spec, saved: SavedState, device: torch.device) -> None:
    """Under changed settings, the rule's frozen submodules stay as they were built: they may be another teacher."""
    own = saved.metadata.get("update_rule", {})
    if not isinstance(rule, nn.Module):
        if readable({"update_rule": own.get("state")}).get("update_rule") is not None and implements(
            rule, "load_state_dict"
        ):
            kept = saved.metadata.get("on_host", {}).get("update_rule")
            rule.load_state_dict(put_on(device, {"state": saved.read(own["state"], lambda _: None)}, kept)["state"])
        return
    entries, like = below(saved.metadata["weights"], "rule"), rule.state_dict()
    if own.get("spec") != spec:
        frozen = {name for name, child in rule.named_children() if not any(p.requires_grad for p in child.parameters())}
        entries = {name: value for name, value in entries.items() if name.partition(".")[0] not in frozen}
    wanted = {name: value for name, value in entries.items() if name in like}
    load_into(
        rule, saved.read(readable(wanted), lambda keys: like.get(keys[0]) if len(keys) == 1 else None), strict=False
    )


def restore_rule_beside(rule: Any, spec: Spec, weights: Path, device: torch.device, trusted: bool) -> None:
    """Restore the rule for an evaluation of `weights`, which are a checkpoint or a run's `model/`."""
    if not (rule.state_dict() if hasattr(rule, "state_dict") else None):
        return
    checkpoint: Path | None = weights
    if not weights.is_dir():
        update = read_json(weights.with_name(MODEL_FILE)).get("update")
        checkpoint = CheckpointStore(RunFolder(weights.parents[1]).checkpoints).at(update)
    if checkpoint:
        restore_rule(rule, spec, SavedState(checkpoint, trusted), device)
    elif not isinstance(rule, nn.Module) or any(parameter.requires_grad for parameter in rule.parameters()):
        raise SettingError(
            "update_rule",
            f"no checkpoint lies beside {weights.parent}, so the rule would lack what it learned in training. Name a "
            "checkpoint in checkpoint.init_from or, to run the model without the rule, set update_rule=null.",
        )
