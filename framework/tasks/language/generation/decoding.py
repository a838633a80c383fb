"""Text generation, by the fast generator or by transformers' `generate`. No row's text depends on another's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from framework.models.pretrained import transformers_zoo
from framework.tasks.language.generation.fast_generator import FastGenerator, Prompts
from framework.tasks.language.generation.sampling import Rules, Sampling
from framework.utils import devices
from framework.utils.pretrained import quiet_transformers
from framework.utils.seeding import key

_PASSED_ON = ("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size")
_ONLY_GENERATE_HAS = ("forced_bos_token_id", "forced_eos_token_id", "bad_words_ids")
# Not cuDNN's, which plans anew for each length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
# From the prompts as tensors: all that `generate` is to read.
Inputs = Callable[[dict[str, Tensor]], dict[str, Any]]


@dataclass
class DecodingRow:
    prompt: list[int]
    noise_key: int
    generated: list[int]
    is_done: bool = False
    stop_token: int | None = None  # It has ended the text, and is no part of `generated`.
    # It gets the tokens so far and whether the model has ended the text, and says whether to go on.
    on_tokens: Callable[[list[int], bool], bool] | None = None


@dataclass
class Decoder:
    network: Any
    settings: Mapping[str, Any]  # Those of `generation`, `synced` for sharded weights, and maybe `suppress_tokens`.
    defaults: Mapping[str, Any]  # The checkpoint's.
    stop_ids: Sequence[int]
    device: torch.device
    inputs: Inputs
    fast: FastGenerator | None  # None for a network that it does not fit.

    def generate(self, rows: list[DecodingRow], positions: int | None) -> None:
        """A text that would outgrow the model's positions is generated in rounds, each from its last tokens."""
        most = self.settings["max_new_tokens"]
        fits = [not positions or len(row.prompt) + most <= positions for row in rows]
        self._rounds([row for row, own in zip(rows, fits, strict=True) if own], most, None)
        if positions:
            step = round_size(most, positions)
            self._rounds([row for row, own in zip(rows, fits, strict=True) if not own], step, max(1, positions - step))

    def _rounds(self, rows: list[DecodingRow], step: int, context: int | None) -> None:
        for generated in range(0, self.settings["max_new_tokens"], step):
            rows = [row for row in rows if not row.is_done]
            if not self._on_any_rank(bool(rows)):
                return
            own = rows or [DecodingRow([0], 0, [])]  # This rank has to join the others' gathers.
            count = min(step, self.settings["max_new_tokens"] - generated)
            for row, tokens in zip(own, self._round(own, context, generated, count), strict=True):
                end = self._end_of(tokens)
                row.generated += tokens[:end]
                row.is_done |= end is not None
                row.stop_token = None if end is None else tokens[end]

    def _end_of(self, tokens: list[int]) -> int | None:
        return next((place for place, token in enumerate(tokens) if token in self.stop_ids), None)

    def _goes_on(self, rows: list[DecodingRow], number: int, tokens: list[int]) -> bool:
        row, end = rows[number], self._end_of(tokens)
        if row.on_tokens and not row.is_done:
            row.is_done = not row.on_tokens(row.generated + tokens[:end], end is not None)
        return not row.is_done

    def _round(self, rows: list[DecodingRow], context: int | None, generated: int, count: int) -> list[list[int]]:
        texts = [(row.prompt + row.generated)[-context if context else 0 :] for row in rows]
        padded = _padded(texts, not self.network.config.is_encoder_decoder)
        inputs = self.inputs({name: devices.send(own, self.device) for name, own in padded.items()})
        keys = torch.tensor([key(self.settings["seed"], "generate", row.noise_key) for row in rows])
        prompts = Prompts(inputs, len(set(map(len, texts))) > 1, devices.send(keys, self.device), generated)
        if inputs.keys() == padded.keys():  # With images, equal tokens need not be equal prompts.
            prompts.copies = math.gcd(*(len(list(equal)) for _, equal in groupby(texts)))
        options = dict(self.defaults) | {name: own for name in _PASSED_ON if (own := self.settings[name]) is not None}
        if options["num_beams"] == 1 and any(row.on_tokens for row in rows):  # A beam may still lose its lead.
            prompts.goes_on = partial(self._goes_on, rows)
        if banned := self.settings.get("suppress_tokens"):
            options["suppress_tokens"] = [*options.get("suppress_tokens", ()), *banned]
        needs_generate = options["num_beams"] > 1 or self.settings["synced"] or options.keys() & _ONLY_GENERATE_HAS
        fast = None if needs_generate else self.fast
        with sdpa_kernel(_KERNELS):
            tokens = fast.generate(self.network, prompts, self._rules(options), count) if fast else None
            return tokens or self._generate(prompts, options, count)

    def _rules(self, options: Mapping[str, Any]) -> Rules:
        return Rules(
            tuple(self.stop_ids),
            tuple(options.get("suppress_tokens", ())),
            self.settings["min_new_tokens"] or 0,
            options.get("repetition_penalty", 1.0),
            options.get("no_repeat_ngram_size", 0),
            self._sampling(),
        )

    def _sampling(self) -> Sampling | None:
        temperature, top_k, top_p = (self.settings[name] for name in ("temperature", "top_k", "top_p"))
        return Sampling(temperature, top_k, None if top_p == 1 else top_p) if self.settings["do_sample"] else None

    def _generate(self, prompts: Prompts, options: dict[str, Any], count: int) -> list[list[int]]:
        start = 1 if self.network.config.is_encoder_decoder else prompts.inputs["input_ids"].shape[1]
        if (fewest := (self.settings["min_new_tokens"] or 0) - prompts.generated) > 0:
            options["min_new_tokens"] = min(fewest, count)
        options |= {"max_new_tokens": count, "do_sample": False, "synced_gpus": self.settings["synced"]}
        options |= {"eos_token_id": list(self.stop_ids), "pad_token_id": self.stop_ids[0], "use_cache": True}
        sampling = self._sampling()
        choosers = [_Drawing(sampling, prompts.keys, prompts.generated - start)] if sampling else []
        with quiet_transformers() as library:
            if prompts.goes_on:
                options["stopping_criteria"] = library.StoppingCriteriaList([_Asking(prompts.goes_on, start)])
            output = self.network.generate(
                **prompts.inputs, **options, logits_processor=library.LogitsProcessorList(choosers)
            )
        tokens: list[list[int]] = output[:, start:].tolist()
        return tokens

    def _on_any_rank(self, flag: bool) -> bool:
        if not self.settings["synced"]:
            return flag
        dist.all_reduce(total := torch.full((), float(flag), device=self.device))
        return bool(total)


def round_size(max_new_tokens: int, positions: int) -> int:
    return max(1, min(max_new_tokens, positions // 8))


@dataclass
class _Drawing:
    """Leaves `generate` only the token that the fast generator would draw."""

    sampling: Sampling
    keys: Tensor
    offset: int  # From a token's column to its number in its text.

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        keys = self.keys if scores.is_cuda else self.keys.cpu()  # Other devices may lack double precision.
        drawn = self.sampling.draw(scores.to(keys.device), keys, tokens.shape[1] + self.offset)
        return torch.full_like(scores, -math.inf).scatter_(1, drawn.to(scores.device), 0)


@dataclass
class _Asking:
    """Tells `generate` which texts are not wanted any more."""

    goes_on: Callable[[int, list[int]], bool]
    start: int  # The column of the first new token.

    def __call__(self, tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        ends = [not self.goes_on(number, own) for number, own in enumerate(tokens[:, self.start :].tolist())]
        return torch.tensor(ends, device=tokens.device)


def _padded(texts: list[list[int]], on_the_left: bool) -> dict[str, Tensor]:
    """Pad with a row's own first token, so that a penalty on repetition sees no token that the row lacks."""
    width, side = max(map(len, texts)), "left" if on_the_left else "right"
    mask = pad_sequence([torch.ones(len(text), dtype=torch.long) for text in texts], True, 0, side)
    fill = [text[:1] * (width - len(text)) for text in texts]
    ids = [own + text if on_the_left else text + own for own, text in zip(fill, texts, strict=True)]
    return {"input_ids": torch.tensor(ids), "attention_mask": mask}


def checkpoint_defaults(network: Any) -> dict[str, Any]:
    """Take a checkpoint's special tokens and penalties. The config decides on sampling and on the length."""
    names = [f"{kind}_token_id" for kind in ("bos", "eos", "decoder_start", "forced_bos", "forced_eos")]
    names += ["suppress_tokens", "bad_words_ids", "early_stopping", *_PASSED_ON[1:]]
    own = network.generation_config
    return {name: value for name in names if (value := getattr(own, name, None)) is not None}


def set_defaults(network: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return those that are known. The network keeps only its special tokens, so that nothing else acts unseen."""
    library = transformers_zoo.library()
    with quiet_transformers():
        network.generation_config = library.GenerationConfig()
        vars(network.generation_config).update(defaults)
        known = checkpoint_defaults(network)
        tokens = {name: value for name, value in known.items() if name.endswith("_token_id")}
        network.generation_config = library.GenerationConfig(**tokens)
    return known
