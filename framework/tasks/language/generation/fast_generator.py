"""Text generation with a cache of fixed size and, on a GPU, one CUDA graph a token.

A token of a small model costs the GPU less time than Python needs to ask for it. So each step is recorded, for a few
numbers of rows and columns, and the host looks at the tokens only now and then. A CPU runs the same steps, unrecorded.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.models.pretrained.four_bit import is_quantized
from framework.tasks.language.generation.fixed_batch import FixedBatch
from framework.tasks.language.generation.fixed_cache import cached_attention
from framework.tasks.language.generation.fixed_weights import FixedWeights, autocast_dtype
from framework.tasks.language.generation.sampling import Rules
from framework.utils import devices
from framework.utils.console import log
from framework.utils.recorder import Recorder, Replay, recorder_for

_LOOK_EVERY = 8  # Tokens, with graphs. Each look waits for the device.
_FEWEST_ROWS, _FEWEST_COLUMNS = 16, 256  # Less is no faster on a GPU, and so not worth a graph.


@dataclass
class Prompts:
    inputs: Mapping[str, Tensor]  # For the network, padded on the left.
    is_padded: bool
    keys: Tensor  # They seed each row's noise.
    generated: int  # Tokens that earlier rounds gave each text.
    copies: int = 1  # Each prompt stands in this many rows on end.
    # It gets a prompt's number and this round's tokens, whenever those have grown, and says whether to go on.
    goes_on: Callable[[int, list[int]], bool] | None = None


class _Unfit(Exception):
    pass


class FastGenerator:
    """Keeps its graphs and their memory from batch to batch, until `release`."""

    def __init__(self) -> None:
        self._is_checked = self._has_given_up = self._has_lacked_memory = False
        self._weights: FixedWeights | None = None
        self._batch: FixedBatch | None = None
        self._recorder: Recorder | None = None
        self._replays: dict[tuple[int, int], Replay] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A graph cannot be copied, so a model's copy starts without them."""
        return FastGenerator, ()

    def release(self) -> None:
        self._weights = self._batch = self._recorder = None
        self._replays = {}

    def generate(self, network: Any, prompts: Prompts, rules: Rules, count: int) -> list[list[int]] | None:
        """Up to `count` tokens a row, with any that follow its stop token. None leaves the batch to `generate`."""
        device = prompts.keys.device
        # Weights that are sharded have another type, or are empty.
        is_whole = all((type(own) is nn.Parameter or is_quantized(own)) and own.numel() for own in network.parameters())
        if self._has_given_up or device.type not in ("cpu", "cuda") or not is_whole or network.training:
            return None
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._check(network, rules, device)
                with self._prepared(network, device):
                    return self._generate(network, prompts, rules, count)
        except _Unfit as reason:
            log.info(f"Texts are written by transformers' generate, which is slower: {reason}.")
            self._has_given_up = True
        except torch.OutOfMemoryError:  # The next batch may be smaller.
            if not self._has_lacked_memory:
                log.info(
                    "A cache of fixed size does not fit into memory, so transformers' generate writes such batches."
                )
            self._has_lacked_memory = True
        finally:
            if not self._recorder:  # Without graphs, nothing is worth its memory.
                self.release()
        self.release()
        return None

    @contextmanager
    def _prepared(self, network: Any, device: torch.device) -> Iterator[None]:
        if not self._weights or not self._weights.fits(network, device):
            self.release()
            self._weights = FixedWeights(network, device)
        with self._weights.in_place(network), cached_attention(network):
            yield

    def _check(self, network: Any, rules: Rules, device: torch.device) -> None:
        """Compare a padded row's scores, after the prompt and after one more token, with the network's own."""
        if self._is_checked:
            return
        vocabulary = network.config.get_text_config().vocab_size
        ids = (torch.arange(10, device=device).view(2, 5) + vocabulary // 2) % vocabulary
        mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]], device=device)
        batch = FixedBatch(2, 16, replace(rules, sampling=None), device)
        with _or_unfit("the model cannot use a cache of fixed size"):
            with self._prepared(network, device):
                first = batch.start(network, {"input_ids": ids, "attention_mask": mask}, True, ids[:, 0], 0)
                found = torch.stack([first[0], batch.advance(network, 2, 16)[0]])
            expected = network(input_ids=batch.tokens[:1, 2:6], use_cache=False).logits[0, -2:]
        _compare(found, expected, "with a cache of fixed size")
        self._is_checked = True

    def _generate(self, network: Any, prompts: Prompts, rules: Rules, count: int) -> list[list[int]]:
        total, width = prompts.inputs["input_ids"].shape
        batch = self._room_for(total, width + count, rules, prompts.keys.device)
        batch.start(network, prompts.inputs, prompts.is_padded, prompts.keys, prompts.generated, prompts.copies)
        texts: list[list[int]] = [[] for _ in range(total)]
        unfinished = {row: row for row in range(total)}  # The prompts' numbers, by their rows in the batch.
        seen, made, rows, stops = 0, 1, total, set(rules.stop_ids)
        while True:
            latest = batch.tokens[:rows, width + seen : width + made].tolist()
            for row, number in list(unfinished.items()):
                texts[number] += latest[row]
                is_wanted = not prompts.goes_on or prompts.goes_on(number, texts[number])
                if not is_wanted or not stops.isdisjoint(latest[row]):
                    del unfinished[row]
            if not unfinished or made == count:
                return texts
            seen, made = made, min(count, made + (_LOOK_EVERY if self._recorder else 1))
            rows, columns = self._shape(batch, len(unfinished), width + made - 1)
            unfinished = _moved_up(batch, unfinished, rows)
            for _ in range(made - seen):
                self._advance(network, batch, rows, columns)

    def _room_for(self, rows: int, columns: int, rules: Rules, device: torch.device) -> FixedBatch:
        if self._batch:
            held_rows, held_columns = self._batch.tokens.shape
            if rows <= held_rows and columns <= held_columns and rules == self._batch.rules:
                return self._batch
            rows, columns = max(rows, held_rows), max(columns, held_columns)
        self._batch, self._replays, self._recorder = None, {}, recorder_for(device)
        if self._recorder:
            rows, columns = _rounded(rows, min(_FEWEST_ROWS, _power_of_two(rows))), _rounded(columns, _FEWEST_COLUMNS)
        self._batch = FixedBatch(rows, columns, rules, device)
        return self._batch

    def _shape(self, batch: FixedBatch, rows: int, columns: int) -> tuple[int, int]:
        if not self._recorder:
            return rows, columns
        most_rows, most_columns = batch.tokens.shape
        rows, columns = _power_of_two(max(rows, _FEWEST_ROWS)), _power_of_two(max(columns, _FEWEST_COLUMNS))
        return min(rows, most_rows), min(columns, most_columns)

    def _advance(self, network: Any, batch: FixedBatch, rows: int, columns: int) -> None:
        if not self._recorder:
            batch.advance(network, rows, columns)
        elif replay := self._replays.get((rows, columns)):
            replay()
        else:
            recorded: list[Tensor] = []
            with _or_unfit("a step cannot be recorded as a CUDA graph"):
                with self._recorder.rehearsing():
                    expected = batch.advance(network, rows, columns)
                batch.take_back()
                replay = self._recorder.record(lambda: recorded.append(batch.advance(network, rows, columns)))
            replay()
            _compare(recorded[0], expected, "in a CUDA graph")
            self._replays[rows, columns] = replay


def _moved_up(batch: FixedBatch, unfinished: dict[int, int], rows: int) -> dict[int, int]:
    """Texts that lie beyond the first `rows` take the places of finished ones."""
    free = (row for row in range(rows) if row not in unfinished)
    moves = {row: next(free) for row in unfinished if row >= rows}
    for source, target in moves.items():
        batch.move_row(source, target)
    return {moves.get(row, row): number for row, number in unfinished.items()}


def _compare(found: Tensor, expected: Tensor, where: str) -> None:
    is_half = expected.dtype.itemsize < 4 or autocast_dtype(expected.device)
    gap, size = float((found.float() - expected.float()).norm()), float(expected.float().norm())
    if not gap <= (0.1 if is_half else 0.01) * size:
        raise _Unfit(f"the model's scores differ {where}")


@contextmanager
def _or_unfit(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if devices.is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise _Unfit(f"{problem} ({type(error).__name__}: {cause:.200})") from error


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _rounded(number: int, step: int) -> int:
    return number + -number % step
