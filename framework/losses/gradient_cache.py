"""A contrastive loss over several micro-batches a rank, with the gradients of the whole batch (Gao et al., 2021).

A first pass collects every embedding, without gradients. The loss's gradient for each follows from those alone.
The second pass hands it to the model, one micro-batch at a time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from framework.distributed.across_ranks import RankGroup
from framework.errors import SettingError


class Pairs(NamedTuple):
    rows: Tensor  # An image's embedding, and then its text's.
    marks: Tensor  # Its group, and 0 for padding.

    @property
    def images(self) -> Tensor:
        return self.rows.chunk(2, 1)[0]

    @property
    def texts(self) -> Tensor:
        return self.rows.chunk(2, 1)[1]

    @property
    def is_sample(self) -> Tensor:
        return self.marks[:, 1].bool()

    def matches(self, others: "Pairs") -> Tensor:
        return (self.marks[:, :1] == others.marks[:, 0]) & others.is_sample


class GradientCache:
    def __init__(self, compare: Callable[..., Tensor], group: RankGroup | None, passes: int) -> None:
        self._compare, self._group, self._passes = compare, group, passes
        self._blocks: list[Pairs] = []  # Of each pass, from all ranks.
        self._own: list[tuple[slice, bool]] = []  # This rank's rows among them, and whether they are samples.
        self._learned: Sequence[Tensor] = ()
        self._gradients: Tensor | None = None
        self.rows_collected, self.is_complete = 0, False

    def collect(self, own: Pairs, everyone: Pairs, learned: Sequence[Tensor], counts: bool) -> Tensor:
        first = self.rows_collected + (self._group.rank * self._group.rows_per_rank if self._group else 0)
        self._own.append((slice(first, first + len(own.rows)), counts))
        self._blocks.append(everyone)
        self._learned = [value.detach().clone() for value in learned]  # FSDP frees a parameter after the pass.
        self.rows_collected += len(everyone.rows)
        return own.rows.new_zeros(())

    def complete(self, with_gradients: bool) -> None:
        """Every rank calls this, between the two passes."""
        if len(self._blocks) != self._passes:
            problem = "to be accumulated, a contrastive loss must be called once a micro-batch."
            raise SettingError("losses", f"{problem} Set training.micro_batch_size=null.")
        self._everyone, self.is_complete = Pairs(*map(torch.cat, zip(*self._blocks, strict=True))), True
        if not with_gradients:
            return
        everyone = self._everyone._replace(rows=self._everyone.rows.detach().requires_grad_())
        self._gradients = torch.zeros_like(everyone.rows)
        for span in (span for span, counts in self._own if counts):
            loss = self._compare(Pairs(everyone.rows[span], everyone.marks[span]), everyone, *self._learned)
            self._gradients += torch.autograd.grad(loss, everyone.rows)[0]
        if self._group:
            self._group.all_reduce(self._gradients)

    def replay(self, rows: Tensor, learned: Sequence[Tensor]) -> Tensor:
        """The value of this micro-batch's part of the loss, with the whole loss's gradient for its `rows`."""
        span, _ = self._own.pop(0)
        loss = self._compare(Pairs(rows.detach(), self._everyone.marks[span]), self._everyone, *learned)
        return loss if self._gradients is None else loss + ((rows - rows.detach()) * self._gradients[span]).sum()
