"""What an evaluation makes of the texts that a model generates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.contracts import Batch
from framework.data.loading.loaders import DataLoader
from framework.data.loading.tasks import has_targets
from framework.data.task_adapter import TaskAdapters
from framework.errors import abridge
from framework.metrics.adapter import MetricAdapter
from framework.step.rewards import Rewards
from framework.utils.console import log

_NOTABLE = 0.05  # A share of the texts.


class Generated(NamedTuple):
    """A micro-batch of prompts."""

    task: str | None
    ids: list[Any]
    columns: dict[str, list[Any]]  # prompt, text and references and, with rewards, reward and rewards.
    unfinished: int


def reads_text(adapter: MetricAdapter) -> bool:
    return bool(adapter.target_key == "references")


@dataclass
class PromptPass:
    loader: DataLoader
    dataset: Any  # The split whose prompts these are.
    tasks: TaskAdapters
    max_new_tokens: int
    examples: int
    rewards: Rewards | None = None
    unfinished_share: float = 0.0  # max_new_tokens ended this share of the latest pass's texts.
    _has_warned: bool = False

    def read(self, batch: Batch, output: Mapping[str, Any], task: str | None) -> Generated:
        own, ids = self.tasks[task], batch["id"]
        truth = own.truth(batch, ids) if has_targets(self.dataset, task) else {}
        columns = {"prompt": batch.get("prompt") or list(map(str, ids)), **own.decode(output, batch, ids), **truth}
        columns.setdefault("references", [[] for _ in ids])
        if "text" not in columns:
            raise own.error("decode", f"gave only {abridge(columns)}. A task that generates must give a `text`.")
        if self.rewards:
            texts = zip(columns["text"], batch["row"], batch["place"], strict=True)
            scores = [
                self.rewards.score([text], row, place, batch["generation"]["seed"])[0] for text, row, place in texts
            ]
            columns |= {"reward": list(map(self.rewards.total, scores)), "rewards": scores}
        tokens = () if own.open_ended else output.get("tokens", ())
        unfinished = sum(len(generated) >= self.max_new_tokens for generated in tokens)
        return Generated(task, ids, columns, unfinished)

    def note_unfinished(self, unfinished: int, total: int, split: str) -> None:
        self.unfinished_share = unfinished / total if total else 0.0
        if self.unfinished_share > _NOTABLE and total > self.examples and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{unfinished:,} of {total:,} texts of {split} were cut off at generation.max_new_tokens, "
                f"{self.max_new_tokens:,}. If the answers are longer than that, raise it."
            )
