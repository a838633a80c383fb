"""A contrastive loss over several micro-batches a rank, with the gradients of the whole batch (Gao et al., 2021).

A first pass collects every embedding, without gradients. The loss's gradient for each follows from those alone.
The second pass hands it to the model, one micro-batch at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from framework.distributed.across_ranks import AcrossRanks, RankGroup
from framework.distributed.fixed_order import FixedOrder, OrderedSum
from framework.errors import SettingError


class Pairs(NamedTuple):
    rows: Tensor  # What is compared of each sample, such as an image's embedding and then its text's.
    marks: Tensor  # Its group, then a 1 that tells it from padding, and any further ids.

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


class WholeUpdateLoss(nn.Module, AcrossRanks):
    """A loss that compares each sample with all others of the update, whichever rank and micro-batch has them."""

    gradient_cache: "GradientCache | None" = None  # While a batch of several micro-batches a rank is run.

    def over_update(self, own: Pairs, *learned: Tensor) -> Tensor:
        """Return this micro-batch's part of the loss. Its rows must be as wide as those of every other."""
        if self.gradient_cache and self.gradient_cache.is_complete:
            return self.gradient_cache.replay(own.rows, learned)
        everyone = Pairs(*(self.group.all_gather(part * self.counts) for part in own)) if self.group else own
        if self.gradient_cache:
            return self.gradient_cache.collect(own, everyone, learned, self.counts)
        return self.compare(own, everyone, *learned)

    def compare(self, own: Pairs, everyone: Pairs, *learned: Tensor) -> Tensor:
        """The summed loss of `own`, which are among `everyone`."""
        raise NotImplementedError


class GradientCache:
    def __init__(self, compare: Callable[..., Tensor], group: RankGroup | None, passes: int) -> None:
        self._compare, self._group, self._passes = compare, group, passes
        self._blocks: list[Pairs] = []  # Each pass adds one, with the rows of all ranks.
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
        self._everyone, self.is_complete = self._joined(), True
        if with_gradients:
            self._gradients = self._summed(self._gradient_of(span) for span, counts in self._own if counts)

    def replay(self, rows: Tensor, learned: Sequence[Tensor]) -> Tensor:
        """The value of this micro-batch's part of the loss, with the whole loss's gradient for its `rows`."""
        span, _ = self._own.pop(0)
        loss = self._compare(Pairs(rows.detach(), self._everyone.marks[span]), self._everyone, *learned)
        return loss if self._gradients is None else loss + ((rows - rows.detach()) * self._gradients[span]).sum()

    def _joined(self) -> Pairs:
        return Pairs(*map(torch.cat, zip(*self._blocks, strict=True)))

    def _gradient_of(self, span: slice) -> Tensor:
        """Return the gradient of one micro-batch's part of the loss, for the rows of all ranks."""
        everyone = self._everyone._replace(rows=self._everyone.rows.detach().requires_grad_())
        loss = self._compare(Pairs(everyone.rows[span], everyone.marks[span]), everyone, *self._learned)
        return torch.autograd.grad(loss, everyone.rows)[0]

    def _summed(self, gradients: Iterable[Tensor]) -> Tensor | None:
        total = sum(gradients, torch.zeros_like(self._everyone.rows))
        if self._group:
            self._group.all_reduce(total)
        return total


class OrderedCache(GradientCache):
    """The cache for a fixed order. Rows lie in their micro-batches' order, and are gathered between the passes."""

    def __init__(self, compare: Callable[..., Tensor], order: FixedOrder, passes: int) -> None:
        super().__init__(compare, None, passes)
        self._order = order
        self.rows_collected = order.own.start * order.micro_batch_size

    def collect(self, own: Pairs, everyone: Pairs, learned: Sequence[Tensor], counts: bool) -> Tensor:
        if (missing := self._order.micro_batch_size - len(own.rows)) < 0:
            problem = "under training.deterministic=true, a contrastive loss takes one pair of embeddings a sample."
            raise SettingError("losses", f"{problem} Set training.fixed_order=false.")
        if not counts:
            self.rows_collected = 0  # A filler's loss is dropped, so any rows will do for it.
        padded = Pairs(*(torch.nn.functional.pad(part, (0, 0, 0, missing)) for part in own))
        return super().collect(own, padded, learned, counts)

    def _joined(self) -> Pairs:
        real = sum(counts for _, counts in self._own)
        tables = (self._order.table(parts[:real], parts[0]) for parts in zip(*self._blocks, strict=True))
        return Pairs(*(table.flatten(0, 1) for table in tables))

    def _summed(self, gradients: Iterable[Tensor]) -> Tensor | None:
        total = OrderedSum(self._order, [self._everyone.rows])
        for gradient in gradients:
            total.add([gradient])
        return total.finish()[0]
