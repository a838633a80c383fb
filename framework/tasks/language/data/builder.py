"""What the datasets for text generation share: the tokenizer, the length, and how a sample is shown."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from pydantic import PositiveInt

from framework.contracts import Batch
from framework.data.builder import DatasetBuilder, Fraction, check_fractions
from framework.data.processors.base import Item
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.processing.text_format import CHARACTERS
from framework.tasks.language.processing.token_batches import UNSCORED
from framework.tasks.language.task import TextGeneration

_USUAL_LENGTH, _CHARACTERS_SHOWN = 2048, 400


@dataclass(kw_only=True, eq=False)
class TokenBuilder(DatasetBuilder):
    """The base of the datasets of language models.

    Args:
        data_dir: The folder for downloads and prepared data. Lockstep fills it in from `env.data_dir`.
        model_needs: The inputs that the model reads, and how it wants them processed. Lockstep fills it in.
        root: The folder from which relative paths start.
        tokenizer: A tokenizer on the hub or in a folder, or `characters`. By default it is the model's own.
        characters: The characters of a trained run. Lockstep fills it in.
        max_length: The most tokens in a sample. By default it is the model's number of positions, up to 2,048.
        packing: Whether the samples of a micro-batch are laid end to end, in place of being padded.
        val_fraction: The share of the training samples that is held out for validation, if no validation split is
            given.
        test_fraction: The share of the training samples that is held out for testing, if no other split is given.
    """

    data_dir: str
    model_needs: dict[str, dict[str, Any]] = field(default_factory=dict)
    root: str = "."
    tokenizer: str | None = None
    characters: list[str] | None = None
    max_length: PositiveInt | None = None
    packing: bool = True
    val_fraction: Fraction = 0.1
    test_fraction: Fraction = 0.1

    def __post_init__(self) -> None:
        check_fractions(self.val_fraction, self.test_fraction)
        if (most := self._needs.get("positions")) and self._length > most:
            raise ValueError(f"max_length is {self.max_length:,}, and the model has {most:,} positions.")
        if self.tokenizer == CHARACTERS and self._needs.get("is_pretrained"):
            raise ValueError("a pretrained model needs its own tokenizer. Set dataset.tokenizer=null.")

    @property
    def processor(self) -> ChatProcessor:
        raise NotImplementedError

    def processors(self) -> dict[str, ChatProcessor]:
        return {"text": self.processor}

    def make_task(self, info: dict[str, Any]) -> TextGeneration:
        return TextGeneration(info, self.processors())

    def collate(self, items: Sequence[Item]) -> Item:
        return self.processor.collate(items, self.packing)

    def info(self) -> dict[str, Any]:
        return self.processor.info() | ({"characters": self._characters} if self._by_characters else {})

    @property
    def _needs(self) -> Mapping[str, Any]:
        return self.model_needs.get("tokens", {})

    @property
    def _tokenizer_name(self) -> str:
        return self.tokenizer or self._needs.get("tokenizer") or CHARACTERS

    @property
    def _by_characters(self) -> bool:
        return self._tokenizer_name == CHARACTERS

    @property
    def _characters(self) -> list[str]:
        return self.characters or sorted(self._find_characters())

    def _find_characters(self) -> Collection[str]:
        raise NotImplementedError

    @property
    def _length(self) -> int:
        return self.max_length or min(self._needs.get("positions") or _USUAL_LENGTH, _USUAL_LENGTH)

    def sample_as_text(self, batch: Batch) -> list[tuple[str, str]]:
        ids, about = batch["input_ids"][0].tolist(), [("id", repr(batch["id"][0]))]
        images = [(name, f"{list(tensor.shape)}") for name, tensor in batch.get("vision", {}).items()]
        if "image_mask" in batch.get("per_token", {}):
            ids = batch["input_ids"][0].masked_fill(batch["per_token"]["image_mask"][0], -1).tolist()
        if "targets" not in batch:
            return [*about, ("prompt", self._shown(ids, [False] * len(ids))), *images]
        targets = batch["targets"][0].tolist()
        scored = [target != UNSCORED for target in targets]
        if self.processor.encoder.seq2seq:
            texts = [("source", self._shown(ids, [False] * len(ids))), ("answer", self._shown(targets, scored))]
        else:
            texts = [("text", self._shown([*ids, targets[-1]], [False, *scored]))]
        return [*about, *texts, ("scored", f"{sum(scored):,} tokens, those in ⟦ ⟧"), *images]

    def _shown(self, ids: list[int], scored: list[bool]) -> str:
        decode, parts = self.processor.format.tokenizer.decode, []
        for is_scored, pairs in groupby(zip(ids, scored, strict=True), lambda pair: pair[1]):
            runs = [(number, len(list(same))) for number, same in groupby(number for number, _ in pairs)]
            text = ""
            for is_long, alike in groupby(runs, lambda run: run[1] > 8 or run[0] < 0):  # The tokens of an image.
                if is_long:
                    text += "".join(f"({count} x {decode([n]) if n >= 0 else '<image>'})" for n, count in alike)
                else:
                    text += decode([number for number, count in alike for _ in range(count)])
            text = (
                text
                if len(text) < 2 * _CHARACTERS_SHOWN
                else f"{text[:_CHARACTERS_SHOWN]} ... {text[-_CHARACTERS_SHOWN:]}"
            )
            parts.append(f"⟦{text}⟧" if is_scored else text)
        return repr("".join(parts))[1:-1]
