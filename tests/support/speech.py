"""Tiny random speech recognisers, and manifests of generated sounds."""

import json
from pathlib import Path

import numpy as np
import soundfile
import torch

import framework
from framework.utils.pretrained import quiet_transformers
from tests.support.multimodal import write_csv

WORDS = ["one", "two", "three", "it's", "go"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WAVES = SIZES | {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2, "num_conv_pos_embeddings": 8}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]


def sound(seconds, seed=0, rate=16_000):
    """Return tones whose pitch changes five times a second."""
    pitches = np.random.default_rng(seed).uniform(100, 3000, int(5 * seconds) + 1).repeat(rate // 5)
    return (0.3 * np.sin(2 * np.pi * pitches.cumsum() / rate))[: round(seconds * rate)].astype(np.float32)


def write_manifest(path, count=24, first=0):
    """Each speaker has two recordings, which lie beside the manifest."""
    rows, path = [], Path(path)
    (path.parent / "speech").mkdir(parents=True, exist_ok=True)
    for number in range(first, first + count):
        soundfile.write(path.parent / (name := f"speech/{number}.wav"), sound(0.5 + number % 7 / 10, number), 16_000)
        text = " ".join(np.random.default_rng(number).choice(WORDS, 1 + number % 2))
        rows.append({"audio": name, "speaker": f"s{number // 2}", "text": f"{text.capitalize()}."})
    write_csv(path, rows)
    return rows


def save_whisper(folder, is_multilingual=True):
    """Its window is two seconds, and it writes at most 24 tokens."""
    import tokenizers
    import transformers as library

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {own: number for number, own in enumerate([*alphabet, "Ġg", "Ġt", "<|endoftext|>"])}
    marks = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "startoflm", "startofprev", "nospeech"]
    tokenizer = library.WhisperTokenizer(vocab=vocabulary, merges=[("Ġ", "g"), ("Ġ", "t")], pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{own}|>" for own in [*marks, "notimestamps"]]})
    tokenizer.add_tokens([f"<|{number / 50:.2f}|>" for number in range(101)])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    end = vocabulary["<|endoftext|>"]
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
    config = library.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **{"vocab_size": len(tokenizer), "d_model": 16, "max_source_positions": 100, "max_target_positions": 24},
        **{"init_std": 0.3, "begin_suppress_tokens": None, **ids},
    )
    torch.manual_seed(0)
    model = library.WhisperForConditionalGeneration(config)
    known = {"is_multilingual": is_multilingual, "no_timestamps_token_id": end + len(marks) + 1, "max_length": 24}
    if is_multilingual:
        known["lang_to_id"] = {f"<|{own}|>": end + 2 + number for number, own in enumerate(marks[1:4])}
        known["task_to_id"] = {"translate": end + 5, "transcribe": end + 6}
        known["forced_decoder_ids"] = [[1, None], [2, end + 6]]
    unwritten = [*range(end + 1, known["no_timestamps_token_id"] + 1)]
    model.generation_config = library.GenerationConfig(**ids, **known, suppress_tokens=unwritten)
    _save(folder, model, tokenizer, library.WhisperFeatureExtractor(chunk_length=2))


def save_ctc(folder, has_head=True, model_type="wav2vec2"):
    """Like wav2vec2-base-960h, it normalises over time, writes capitals, and lacks the weight `masked_spec_embed`."""
    import transformers as library

    torch.manual_seed(0)
    is_bert = model_type == "wav2vec2-bert"
    sizes = SIZES | {"add_adapter": True, "output_hidden_size": 16} if is_bert else WAVES
    config = library.AutoConfig.for_model(model_type, vocab_size=len(LETTERS), mask_time_prob=0.0, **sizes)
    model = (library.AutoModelForCTC if has_head else library.AutoModel).from_config(config)
    model.config.mask_time_prob = 0.05
    _save(folder, model, library.SeamlessM4TFeatureExtractor() if is_bert else library.Wav2Vec2FeatureExtractor())
    if has_head:
        (path := Path(folder, "vocab.json")).write_text(json.dumps({own: n for n, own in enumerate(LETTERS)}))
        _save(folder, library.Wav2Vec2CTCTokenizer(str(path)))


def _save(folder, *parts):
    with quiet_transformers():
        for part in parts:
            part.save_pretrained(folder)


def words(model, *more):
    given = ["task=speech_recognition", "dataset.train=train.csv", f"model.name={model}", "loggers=null"]
    return [*given, "training.max_updates=2", "training.batch_size=4", "training.micro_batch_size=4", *more]


def train(model, *more):
    return framework.train(None, words(model, *more))
