"""Direct preference optimisation (Rafailov et al., 2023, arXiv:2305.18290): its forward pass and its loss."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from framework.contracts import Batch, Output, RunState
from framework.errors import SettingError, entry
from framework.models.reference import Reference
from framework.step.forward import call_model
from framework.step.transfer import to_device
from framework.tasks.language.log_probs import log_probs
from framework.tasks.language.processing.token_batches import UNSCORED, collate_tokens
from framework.utils import devices


class DPO(nn.Module):
    """Gives `DPOLoss` each reply's `log_probs`, `reference_log_probs` and `lengths`, with a row for each pair."""

    without_dropout = runs_in_bf16 = True
    cpu_micro_batch_size = 2
    starting_rate_factor = 0.05  # At the rates of fine-tuning, both replies soon become unlikely.

    def __init__(self) -> None:
        super().__init__()
        self.reference = Reference()
        self.cache: ReferenceCache | None = None

    def forward(self, model: nn.Module, batch: Batch, phase: str) -> Output:
        return self._output(model, batch, self.cache.in_training if self.cache else _uncached)

    def evaluate(self, model: nn.Module, batch: Batch) -> Output:
        if "generation" in batch:
            return call_model(model, batch)
        return self._output(model, batch, self.cache.in_evaluation if self.cache else _uncached)

    def _output(self, model: nn.Module, batch: Batch, look_up: Callable[[Batch, "Compute"], Tensor]) -> Output:
        if "reply_keys" not in batch:
            raise SettingError("dataset", "DPO needs pairs of replies. Use dataset=preferences.")

        def compute(replies: Batch) -> Tensor:
            with self.reference.applied(model):
                return log_probs(model, replies).sequences

        reference, own = (
            look_up(batch, compute),
            log_probs(model, batch),
        )  # In this order, their memory does not add up.
        values = {"log_probs": own.sequences, "reference_log_probs": reference, "lengths": own.mask.sum(1)}
        return {name: value.view(-1, 2) for name, value in values.items()} | {"log": {}}


class DPOLoss(nn.Module):
    """The loss of direct preference optimisation, as a mean over the update's pairs. It logs `accuracy` and `margin`.

    Args:
        beta: The factor of a reply's log-ratio to the reference. A higher one keeps the model closer to the reference.
        label_smoothing: The share of the pairs that are taken to be labelled the wrong way round.
        loss_type: TRL's name for the form. `sigmoid_norm` divides each log-ratio by its reply's tokens. `ipo` does so
            too, and squares the distance of their difference from `1 / (2 * beta)`.
    """

    target_key = "targets"

    def __init__(
        self,
        beta: PositiveFloat = 0.1,
        label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0,
        loss_type: Literal["sigmoid", "sigmoid_norm", "ipo"] = "sigmoid",
    ) -> None:
        super().__init__()
        if label_smoothing and loss_type == "ipo":
            raise ValueError("ipo has no label_smoothing. Set it to 0, or choose another loss_type.")
        self.beta, self.label_smoothing, self.loss_type = beta, label_smoothing, loss_type

    def forward(self, output: Output, batch: Batch) -> Tensor:
        ratios = entry(output, "log_probs", "output") - entry(output, "reference_log_probs", "output")
        if self.loss_type != "sigmoid":
            ratios = ratios / output["lengths"]
        margins: Tensor = self.beta * (ratios[:, 0] - ratios[:, 1])
        # Both depend on `beta` and `loss_type`, so the rule leaves them to the loss. A tie counts half.
        output.get("log", {}).update(accuracy=(margins.sign().mean() + 1) / 2, margin=margins.mean())
        if self.loss_type == "ipo":
            return ((margins - 0.5) / self.beta).square().sum()
        return -((1 - self.label_smoothing) * logsigmoid(margins) + self.label_smoothing * logsigmoid(-margins)).sum()


Compute = Callable[[Batch], Tensor]


class ReferenceCache:
    """Keeps each reply's log-probability under DPO's reference, so that no worker or later start computes it again.

    A value is computed in the first update that needs it. Its rounding depends on the other replies of that
    micro-batch, so the workers pool their values after each update, and checkpoints hold them: 12 bytes a reply.
    """

    may_stop, same_state_on_all_ranks = False, True

    def __init__(self) -> None:
        self._known: dict[int, float] = {}
        self._new: dict[tuple[int, ...], tuple[list[int], Tensor]] = {}  # By micro-batch of this update.
        self._evaluated: dict[tuple[int, ...], list[float]] = {}

    def on_start(self, run: RunState) -> None:
        if not isinstance(run.rule, DPO):
            raise SettingError("callbacks", "ReferenceCache needs the update rule DPO. Set its entry to null.")
        if not run.rule.reference.needs_all_ranks:  # Otherwise no rank can leave a pass out.
            run.rule.cache = self

    def in_training(self, batch: Batch, compute: Compute) -> Tensor:
        """Return the values of a micro-batch, and `compute` those that no earlier update has."""
        keys, device = batch["reply_keys"], batch["targets"].device
        values = devices.send(torch.tensor([self._known.get(key, 0.0) for key in keys]), device)
        if not (rows := [row for row, key in enumerate(keys) if key not in self._known]):
            return values
        if "vision" in batch or len(rows) == len(keys):  # A batch does not say which pixels are whose.
            rows, values = list(range(len(keys))), compute(batch)
            found = values
        else:
            found = compute(to_device(_only(rows, batch), device))
            values[devices.send(torch.tensor(rows), device)] = found
        self._new[tuple(keys)] = [keys[row] for row in rows], found
        return values

    def in_evaluation(self, batch: Batch, compute: Compute) -> Tensor:
        """Return the values of a micro-batch. Each evaluation has the same ones, and uses nothing from training."""
        if (keys := tuple(batch["reply_keys"])) not in self._evaluated:
            self._evaluated[keys] = compute(batch).tolist()
        return devices.send(torch.tensor(self._evaluated[keys]), batch["targets"].device)

    def after_update(self, run: RunState) -> None:
        own = [item for keys, found in self._new.values() for item in zip(keys, found.tolist(), strict=True)]
        self._new.clear()
        # Where two micro-batches have computed one reply, the order decides, and not who ran them.
        for key, value in sorted(tuple(item) for items in run.gather("reference values", own) for item in items):
            self._known.setdefault(key, value)

    def state_dict(self) -> dict[str, Tensor]:
        keys = torch.tensor(list(self._known), dtype=torch.int64)
        return {"keys": keys, "values": torch.tensor(list(self._known.values()), dtype=torch.float32)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._known = dict(zip(state["keys"].tolist(), state["values"].tolist(), strict=True))


def _uncached(batch: Batch, compute: Compute) -> Tensor:
    return compute(batch)


def _only(rows: Sequence[int], batch: Batch) -> Batch:
    ids, targets, items = batch["input_ids"].cpu(), batch["targets"].cpu(), []
    for row in rows:
        end = int((targets[row] != UNSCORED).nonzero()[-1]) + 1
        items.append({"input_ids": ids[row, : batch["text_lengths"][row]], "targets": targets[row, :end]})
    return collate_tokens(items, batch["packed"], shares_prefixes=True)
