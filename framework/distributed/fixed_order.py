"""Sums over an update's micro-batches that round alike on any number of ranks.

Micro-batches are the leaves of one binary tree, whose shape depends on their number alone. A rank takes a block of
consecutive leaves, and adds up the whole subtrees in it as it goes. Each rank then receives one slice of every rank's
subtrees, finishes the tree for that slice, and shares the result. A block of m leaves holds at most about 2 log2(m)
subtrees, which bounds both memory and traffic.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from framework.config.schema import Training
from framework.distributed.backends.base import Backend

Node = tuple[int, int]  # The first leaf below it, and the one after its last.

_ALIGNMENT = 8  # Elements. Fused kernels on a GPU are slower on a tensor that starts off a boundary.


def block_of(rank: int, ranks: int, leaves: int) -> range:
    """The numbers of a rank's micro-batches. No rank has more than the one before it."""
    size, extra = divmod(leaves, ranks)
    return range(rank * size + min(rank, extra), (rank + 1) * size + min(rank + 1, extra))


def subtrees(block: range, node: Node) -> list[Node]:
    """The largest nodes at or below `node` whose leaves all lie in `block`."""
    if block.stop <= node[0] or node[1] <= block.start:
        return []
    if block.start <= node[0] and node[1] <= block.stop:
        return [node]
    return [found for child in _children(node) for found in subtrees(block, child)]


class FixedOrder:
    """The tree is that of a full batch. In a short one, the missing micro-batches count as zeros."""

    def __init__(self, backend: Backend, batch_size: int, micro_batch_size: int) -> None:
        self.backend, self.ranks = backend, backend.world.dp_size
        self.micro_batch_size = min(micro_batch_size, batch_size)
        self.leaves = -(-batch_size // micro_batch_size)
        self.own = block_of(backend.world.dp_rank, self.ranks, self.leaves)
        root = (0, self.leaves)
        self.nodes = set(_descendants(root))
        self.subtrees = [subtrees(block_of(rank, self.ranks, self.leaves), root) for rank in range(self.ranks)]

    def table(self, rows: Sequence[Tensor], like: Tensor) -> Tensor:
        """Give every rank every micro-batch's row of small values. `rows` has those of this rank's micro-batches."""
        table = like.new_zeros(self.leaves, *like.shape)
        if rows:
            table[self.own.start : self.own.start + len(rows)] += torch.stack(list(rows))
        self.backend.all_reduce(table)  # The other ranks have zeros in these rows, so nothing is rounded.
        return table


def fixed_order(settings: Training, backend: Backend) -> FixedOrder | None:
    """Return the order of the sums, or None if they may take any."""
    if settings.orders_sums and backend.orders_sums and isinstance(settings.micro_batch_size, int):
        return FixedOrder(backend, settings.batch_size, settings.micro_batch_size)
    return None


class _Buffer(NamedTuple):
    flat: Tensor
    views: list[Tensor]
    given: Tensor  # For each tensor, above zero if any micro-batch has given a value.


class OrderedSum:
    """Sums lists of tensors that are shaped as those in `like`, all of one type. It keeps its memory for the next."""

    def __init__(self, order: FixedOrder, like: Sequence[Tensor]) -> None:
        self._order, self._like = order, like
        self._sizes = [-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in like]
        self._slice = -(-(sum(self._sizes) + len(like)) // order.ranks)
        self._buffers: dict[int, _Buffer] = {}
        self._held: list[Node] = []  # The node whose sum is in each of the first buffers.
        self._given: set[int] = set()

    @torch.no_grad()
    def add(self, tensors: Sequence[Tensor | None]) -> None:
        """Take the values of this rank's next micro-batch. None stands for zeros."""
        held, nodes, leaf = self._held, self._order.nodes, self._next_leaf()
        given = {place: _dense(tensor) for place, tensor in enumerate(tensors) if tensor is not None}
        self._given |= given.keys()
        has_sibling = bool(held) and (held[-1][0], leaf + 1) in nodes
        held.append((held.pop()[0] if has_sibling else leaf, leaf + 1))
        views = self._buffer(len(held) - 1).views
        if not has_sibling and len(given) < len(views):
            torch._foreach_zero_([view for place, view in enumerate(views) if place not in given])
        if given:
            combine = torch._foreach_add_ if has_sibling else torch._foreach_copy_
            combine([views[place] for place in given], list(given.values()))
        while len(held) > 1 and (held[-2][0], held[-1][1]) in nodes:
            self._buffer(len(held) - 2).flat.add_(self._buffer(len(held) - 1).flat)
            held[-2:] = [(held[-2][0], held[-1][1])]

    @torch.no_grad()
    def finish(self) -> list[Tensor | None]:
        """Every rank calls this. The totals hold until the next `add`, and are None where no rank gave a value."""
        while self._next_leaf() < self._order.own.stop:
            self.add([None] * len(self._like))
        is_given = [place in self._given for place in range(len(self._like))]
        if self._order.ranks == 1:
            total = self._buffer(0)
            _drop_sign_of_zeros(total.flat)
        else:
            total = self._sum_over_ranks(is_given)
            # A rank that gave every value itself need not wait for the device.
            is_given = is_given if all(is_given) else total.given.tolist()
        self._held, self._given = [], set()
        return [view if flag else None for view, flag in zip(total.views, is_given, strict=True)]

    def _sum_over_ranks(self, is_given: list[bool]) -> _Buffer:
        """In round n, each rank sends its nth subtree. A buffer that has been sent receives in the round after."""
        order, size = self._order, self._slice
        rounds = max(map(len, order.subtrees))
        slices: dict[Node, Tensor] = {}
        for turn in range(rounds):
            sent, sends = self._buffer(turn), turn < len(self._held)
            sent.given.fill_(1)
            if not all(is_given):
                torch._foreach_zero_([sent.given[place] for place, flag in enumerate(is_given) if not flag])
            nodes = [theirs[turn] for theirs in order.subtrees if turn < len(theirs)]
            received = self._buffer(turn - 1 if turn else rounds).flat[: size * len(nodes)]
            sizes = [size if turn < len(theirs) else 0 for theirs in order.subtrees]
            order.backend.all_to_all(received, sizes, sent.flat if sends else sent.flat[:0])
            slices.update(zip(nodes, received.split(size), strict=True))
        own, total = _sum_below((0, order.leaves), slices), self._buffer(rounds - 1)
        _drop_sign_of_zeros(own)
        order.backend.all_gather(total.flat, own)
        return total

    def _next_leaf(self) -> int:
        return self._held[-1][1] if self._held else self._order.own.start

    def _buffer(self, number: int) -> _Buffer:
        if number not in self._buffers:
            flat = self._like[0].detach().new_zeros(self._slice * self._order.ranks)
            *parts, tail = flat.split([*self._sizes, len(flat) - sum(self._sizes)])
            # Fused optimizers need a gradient to be laid out like its parameter.
            views = [
                part.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
                for part, tensor in zip(parts, self._like, strict=True)
            ]
            self._buffers[number] = _Buffer(flat, views, tail[: len(views)])
        return self._buffers[number]


def _children(node: Node) -> tuple[Node, Node]:
    middle = (node[0] + node[1] + 1) // 2
    return (node[0], middle), (middle, node[1])


def _descendants(node: Node) -> Iterator[Node]:
    yield node
    if node[1] - node[0] > 1:
        for child in _children(node):
            yield from _descendants(child)


def _sum_below(node: Node, known: dict[Node, Tensor]) -> Tensor:
    if node in known:
        return known[node]
    left, right = _children(node)
    return _sum_below(left, known).add_(_sum_below(right, known))


def _dense(tensor: Tensor) -> Tensor:
    return tensor.coalesce().to_dense() if tensor.is_sparse else tensor


def _drop_sign_of_zeros(tensor: Tensor) -> None:
    """A CUDA graph adds a gradient to zeros, so it gives 0.0 where eager code gives -0.0."""
    tensor.add_(0)
