"""Pairs of texts, and tiny random models for them: plain ones, and ones that sentence-transformers has saved."""

import random
from pathlib import Path

import torch

from framework.utils.pretrained import quiet_transformers
from tests.support.multimodal import write_csv

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "far", "and", "fast", "red", "blue", "query", "passage"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def sentences(count, seed=0):
    """No two are equal."""
    draw, found = random.Random(seed), {}
    while len(found) < count:
        found[" ".join(draw.choices(WORDS, k=draw.randint(3, 12)))] = None
    return list(found)


def scored(count, seed=0):
    texts, draw = sentences(2 * count, seed), random.Random(seed)
    return [
        {"sentence1": texts[n], "sentence2": texts[count + n], "score": draw.randint(0, 10) / 2} for n in range(count)
    ]


def triplets(count, negatives=1, seed=0):
    texts = iter(sentences((2 + negatives) * count, seed))
    names = ["anchor", "positive", *(f"negative_{number}" for number in range(1, negatives + 1))]
    return [{name: next(texts) for name in names} for _ in range(count)]


def write_all():
    """In the working directory, under the names that the docs use."""
    write_csv("text_pairs.csv", triplets(40))
    Path("CXC").mkdir()
    for seed, name in enumerate(("val", "test")):
        write_csv(f"CXC/{name}.csv", scored(80, seed))


def save_encoder(folder, model_type="bert", **settings):
    """It has no dropout, unless `settings` give it some, and a tokenizer that knows letter case."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", *WORDS]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)}, do_lower_case=False)
    if model_type == "t5":
        own = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    else:
        own = SIZES | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
        own |= {"max_position_embeddings": 40}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(words), **own | settings)
    kind = transformers.AutoModelForTextEncoding if model_type == "t5" else transformers.AutoModel
    kind = transformers.AutoModelForCausalLM if model_type == "llama" else kind
    torch.manual_seed(0)
    with quiet_transformers():
        kind.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)
