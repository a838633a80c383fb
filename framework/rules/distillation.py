"""A student that learns from a frozen teacher."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from framework.checkpoint.weights import load_weights
from framework.config import projects
from framework.contracts import Batch, Output, declares
from framework.errors import ConfigError, NeedsTrust, SettingError, entry
from framework.inference.model import TrainedModel, load_model
from framework.run_folder.evaluation_plan import find_weights
from framework.step.forward import call_model

_UNSET = "unset"


class Distillation(nn.Module):
    """Adds a teacher's `teacher_scores` to the student's output. The teacher gets the same batch, and never trains.

    Args:
        teacher: A finished run or its `model/`, or any module with a `_target_`.
        weights: The weights to load into such a module, or `null` if its constructor loads them. It must be set for a
            module.
        trust: Whether the teacher's folder may name any code.
        classes: The student's classes, which are compared with the teacher's. The dataset fills it in.
        words: The student's vocabulary, which is compared with the teacher's. The dataset fills it in.
    """

    runs_in_bf16 = True

    def __init__(
        self,
        teacher: Any,
        weights: str | None = _UNSET,
        trust: bool = False,
        classes: list[Any] | None = None,
        words: list[str] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(teacher, str):
            teacher = _load(teacher, trust)
        if isinstance(teacher, TrainedModel):
            _refuse_other_numbering(teacher, {"classes": classes, "words": words})
            teacher = teacher.module
        elif not isinstance(teacher, nn.Module):
            raise ValueError("teacher must be a run folder, a model/ folder, or a module with a _target_.")
        elif weights == _UNSET:
            raise ValueError("set weights to the teacher's, or to null if its constructor loads them itself.")
        if weights not in (None, _UNSET):
            _load_weights(teacher, Path(str(weights)).expanduser())
        self.teacher = teacher.requires_grad_(False).eval()
        self.graph_safe = declares(teacher, "graph_safe")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def forward(self, model: nn.Module, batch: Batch, phase: str) -> Output:
        with torch.no_grad():
            teacher_scores = entry(call_model(self.teacher, batch), "scores", "output")
        return {**call_model(model, batch), "teacher_scores": teacher_scores}

    def evaluate(self, model: nn.Module, batch: Batch) -> Output:
        return self.forward(model, batch, "evaluate")


def _load(name: str, trust: bool) -> TrainedModel:
    """A path, or else `project/folder` in a shipped or installed project."""
    known = [project.parent / name for project in (*projects.installed_projects(), *projects.shipped_projects())]
    path = next((path for path in (Path(name).expanduser(), *known) if path.exists()), Path(name))
    try:
        return load_model(path, trust=trust)
    except NeedsTrust as error:
        message = f"{error.problem} If you trust the folder, set update_rule.trust=true."
        raise SettingError("update_rule.teacher", message) from None
    except ConfigError as error:
        raise SettingError("update_rule.teacher", str(error)) from None


def _load_weights(teacher: nn.Module, path: Path) -> None:
    if not path.exists():
        raise SettingError("update_rule.weights", f"there is no {path}.")
    try:
        if path.suffix in (".pt", ".pth"):
            teacher.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        else:
            load_weights(teacher, find_weights(path), {})
    except (ConfigError, RuntimeError) as error:
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        raise SettingError("update_rule.weights", f"{problem:.400}") from None


def _refuse_other_numbering(teacher: TrainedModel, ours: dict[str, Any]) -> None:
    for name, own in ours.items():
        if own and teacher.info.get(name) not in (None, own):
            remedy = f"Give the dataset the teacher's, in dataset.{name}; its model.json lists them."
            raise SettingError(
                "update_rule.teacher", f"it numbers its {name} otherwise than the dataset does. {remedy}"
            )
