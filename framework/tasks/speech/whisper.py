"""Whisper: its settings for generation, its loss and its transcripts, which all start from the same tokens."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.contracts import Batch
from framework.errors import SettingError, suggest
from framework.models.pretrained.sources import note_source, source_of
from framework.tasks.language.processing.token_batches import UNSCORED
from framework.utils import devices
from framework.utils.imports import optional
from framework.utils.pretrained import fetching, quiet_transformers
from framework.utils.seeding import key, seed_all

POSITIONS_A_SECOND = 50
AT_PAUSES = "cut_at_pauses"  # An export notes under this key of its feature extractor that it has lost its timestamps.
_MULTILINGUAL_SIZE = 51_865  # The English models have one token fewer.
_KEPT = ("suppress_tokens", "begin_suppress_tokens", "max_initial_timestamp_index", "alignment_heads")
_SEARCH = ("min_new_tokens", "num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size")


def generation_of(name: str, config: Any, language: str | None, task: str | None) -> dict[str, Any]:
    """Return the `generation_config`. Its tokens come from the tokenizer, since older checkpoints lack them."""
    with fetching(name) as transformers:
        ids = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).get_vocab()
        if "<|notimestamps|>" not in ids:
            raise OSError("it has no tokenizer of Whisper's")
        try:
            own = transformers.GenerationConfig.from_pretrained(name).to_diff_dict()
        except OSError:  # It has no generation_config.json.
            own = config.to_dict()
    end = ids["<|endoftext|>"]
    values = {setting: own[setting] for setting in _KEPT if own.get(setting) is not None}
    values |= {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "max_length": config.max_target_positions}
    values |= {"decoder_start_token_id": ids["<|startoftranscript|>"], "prev_sot_token_id": ids["<|startofprev|>"]}
    values["no_timestamps_token_id"] = ids["<|notimestamps|>"]
    names = optional("transformers.models.whisper.tokenization_whisper")
    if not own.get("is_multilingual", config.vocab_size >= _MULTILINGUAL_SIZE):
        if (language or "en").lower() not in ("en", "english") or task == "translate":
            raise SettingError("model.name", f"{name} only transcribes English. Name a model without '.en'.")
        return values | {"is_multilingual": False}
    languages = {f"<|{code}|>": ids[f"<|{code}|>"] for code in names.LANGUAGES if f"<|{code}|>" in ids}
    tasks = {one: ids[f"<|{one}|>"] for one in ("transcribe", "translate")}
    forced = [number for _, number in own.get("forced_decoder_ids") or ()]  # Older checkpoints name both in this way.
    language = language or own.get("language") or next((one for one in languages if languages[one] in forced), None)
    values["task"] = task or own.get("task") or ("translate" if tasks["translate"] in forced else "transcribe")
    if language:
        code = names.TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
        if f"<|{code}|>" not in languages:
            advice = suggest(language, [*names.LANGUAGES, *names.TO_LANGUAGE_CODE])
            raise SettingError("model.language", f"{name} has no language '{language}'. {advice}")
        values["language"] = f"<|{code}|>"
    return values | {"is_multilingual": True, "lang_to_id": languages, "task_to_id": tasks}


def prefix_of(generation: Mapping[str, Any]) -> list[int]:
    """Return the tokens before a transcript. A language that is still to be detected has the id 0."""
    start, last = generation["decoder_start_token_id"], generation["no_timestamps_token_id"]
    if not generation["is_multilingual"]:
        return [start, last]
    language = generation["lang_to_id"].get(generation.get("language"), 0)
    return [start, language, generation["task_to_id"][generation["task"]], last]


def prepare(network: Any, generation: Mapping[str, Any], window: int) -> None:
    """Give the network those settings, and keep only the encoder's positions that lie within the window."""
    config, table, count = network.config, network.get_encoder().embed_positions, window * POSITIONS_A_SECOND
    if count < config.max_source_positions:
        source, table.weight = source_of(table.weight), nn.Parameter(table.weight.detach()[:count].clone())
        note_source([table.weight], source)
        table.num_embeddings = config.max_source_positions = count
    table.requires_grad_(False)  # They are sinusoids, which loading has made trainable.
    network.generation_config = optional("transformers").GenerationConfig(**generation)


def summed_loss(network: Any, batch: Batch, rows: Sequence[int]) -> Tensor:
    if not (network.training and network.config.apply_spec_augment):
        return _loss_of(network, batch, rows)
    losses = []
    for row in rows:  # The library draws its masks for a whole batch at once.
        seed_all(key(batch["seed"][row], "speech"), batch["targets"].device)
        losses.append(_loss_of(network, batch, [row]))
    return torch.stack(losses).sum()


def _loss_of(network: Any, batch: Batch, rows: Sequence[int]) -> Tensor:
    generation, inputs = vars(network.generation_config), _joined([batch["sound"][row][0] for row in rows])
    targets = torch.stack([batch["targets"][row] for row in rows])
    prefix = torch.stack([targets.new_full([len(rows)], token) for token in prefix_of(generation)], 1)
    if generation["is_multilingual"] and not generation.get("language"):
        # Prediction starts from the language that the model detects, so training does too.
        first = network(**inputs, decoder_input_ids=prefix[:, :1].clone(), use_cache=False)
        languages = devices.send(torch.tensor(list(generation["lang_to_id"].values())), targets.device)
        prefix[:, 1] = languages[first.logits[:, 0, languages].argmax(1)]
        inputs = {"encoder_outputs": (first.encoder_last_hidden_state,)}
    tokens = torch.cat([prefix, targets[:, :-1].clamp(min=0)], 1)  # No scored token attends to the padding.
    logits = network(**inputs, decoder_input_ids=tokens, use_cache=False).logits[:, prefix.shape[1] - 1 :]
    options: dict[str, Any] = {"ignore_index": UNSCORED, "reduction": "sum"}
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), **options)


def search_options(network: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the keys of `generation` into arguments of the library's `generate`."""
    options = {name: settings[name] for name in _SEARCH if settings[name] is not None}
    if settings["do_sample"]:
        options |= {name: settings[name] for name in ("do_sample", "temperature")}
        options |= {"top_k": settings["top_k"] or 0, "top_p": settings["top_p"] or 1.0}
    room = network.config.max_target_positions - len(prefix_of(vars(network.generation_config)))
    return options | ({"max_new_tokens": settings["max_new_tokens"]} if settings["max_new_tokens"] < room else {})


def transcribe(network: Any, batch: Batch) -> list[list[Tensor]]:
    """Return the tokens of each piece of each recording. The library follows timestamps through a long piece."""
    settings, pieces, found = batch["generation"], list(chain.from_iterable(batch["sound"])), list[Tensor]()
    # A beam search goes on for the whole batch until its longest text ends, which only a GPU can afford.
    runs_alone = settings["do_sample"] or (settings["num_beams"] > 1 and network.device.type == "cpu")
    has_long = any(own["input_features"].shape[-1] > 2 * network.config.max_source_positions for own in pieces)
    size = 1 if runs_alone or has_long else len(batch["sound"])
    for start in range(0, len(pieces), size):
        if settings["do_sample"]:
            seed_all(key(settings["seed"], "generate"), network.device)
        with quiet_transformers():
            found += network.generate(**_joined(pieces[start : start + size]), **search_options(network, settings))
    tokens = iter(found)
    return [list(islice(tokens, len(own))) for own in batch["sound"]]


def cut_at_pauses(samples: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut a sound at 16 kHz into pieces of at most `size`, each at the quietest 0.2 seconds of its second half."""
    pieces, step, steps = [], 160, 20
    while len(samples) > size:
        power = np.square(samples[size // 2 : size]).reshape(-1, step).sum(1)
        end = size // 2 + step * (int(np.convolve(power, np.ones(steps), "valid").argmin()) + steps // 2)
        pieces.append(samples[:end])
        samples = samples[end:]
    return [*pieces, samples]


def _joined(sounds: Sequence[Mapping[str, Tensor]]) -> dict[str, Any]:
    return {name: torch.cat([sound[name] for sound in sounds]) for name in sounds[0]}
