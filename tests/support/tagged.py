"""Sentences with people and places, in the files that taggers read, and tiny models for them."""

import json
import random
from pathlib import Path

import torch

from framework.utils.pretrained import quiet_transformers
from tests.support import subwords

NAMES = {"PER": ("Anna", "Anna Berg", "Bert", "Carla Dorn"), "LOC": ("Paris", "Oslo", "New York", "Rio")}
_OTHERS = ("we", "met", "in", "the", "saw", "on", "left", "to", "by", ",")
HEAD = ["O", "B-MISC", "I-MISC", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def sentences(count, seed=0, parts=4):
    """Each is its tokens and their tags in BIO."""
    draw, found = random.Random(seed), []
    for _ in range(count):
        tokens, tags = [], []
        for _ in range(parts):
            label, other = draw.choice(list(NAMES)), draw.sample(_OTHERS, draw.randint(1, 2))
            name = draw.choice(NAMES[label]).split() if draw.random() < 0.6 else []
            tokens += [*other, *name]
            tags += ["O"] * len(other) + [f"{'I' if place else 'B'}-{label}" for place in range(len(name))]
        found.append((tokens, tags))
    return found


def with_spans(tokens, tags):
    """Return the text, and its [start, end, label]."""
    spans, start = [], 0
    for token, tag in zip(tokens, tags, strict=True):
        if tag[0] == "B":
            spans.append([start, start + len(token), tag[2:]])
        elif tag[0] == "I":
            spans[-1][1] = start + len(token)
        start += len(token) + 1
    return " ".join(tokens), spans


def conll(rows, separator="\t"):
    return "\n".join("".join(f"{token}{separator}{tag}\n" for token, tag in zip(*row, strict=True)) for row in rows)


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def save_model(folder, kind="wordpiece", head=None, **changes):
    """With the tags of a `head`, it is a tagger, and otherwise only an encoder."""
    import transformers as library

    torch.manual_seed(0)
    tokenizer, family = subwords.tokenizer(kind), "bert" if kind == "wordpiece" else "roberta"
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"vocab_size": len(tokenizer), "pad_token_id": 1, "initializer_range": 0.2 if head else 0.02}
    config = library.AutoConfig.for_model(
        family, **sizes | changes, **({"id2label": dict(enumerate(head))} if head else {})
    )
    with quiet_transformers():
        (library.AutoModelForTokenClassification if head else library.AutoModel).from_config(config).save_pretrained(
            folder
        )
        tokenizer.save_pretrained(folder)
    return str(Path(folder).absolute())


def write_for_docs():
    Path("train.conll").write_text(conll(sentences(40)))
    Path("test.conll").write_text(conll(sentences(8, 1)))
    Path("WNUT17").mkdir()
    for seed, name in enumerate(("emerging.dev.conll", "emerging.test.annotated", "wnut17train.conll")):
        Path("WNUT17", name).write_text(conll(sentences(32 if seed == 2 else 8, seed)))
    save_model("models/tagger", head=HEAD)
