"""A tiny masked language model, and texts for it."""

import random

from tests.support import subwords

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def save_encoder(kind="wordpiece", folder="encoder", **settings):
    import tokenizers
    import torch
    import transformers

    tokenizer = subwords.tokenizer(kind)
    mask = "[MASK]" if kind == "wordpiece" else tokenizers.AddedToken("<mask>", lstrip=True, special=True)
    tokenizer.add_special_tokens({"mask_token": mask})
    sizes = SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 66, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model("bert" if kind == "wordpiece" else "roberta", **sizes, **settings)
    torch.manual_seed(0)
    for part in (tokenizer, transformers.AutoModelForMaskedLM.from_config(config)):
        part.save_pretrained(folder)
    return tokenizer


def sentences(count, words=6):
    chance = random.Random(0)
    return [" ".join(chance.choices(["the", "in", "on", "is", "met"], k=words)) + f" {n}" for n in range(count)]
