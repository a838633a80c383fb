"""Generated questions whose answers lie between a Q and a Z, and tiny models that can learn that."""

import json
import random
from pathlib import Path

from framework.utils.pretrained import quiet_transformers
from tests.support import subwords

WORDS = ["the", "met", "in", "an", "is", "on", "cafe\u0301", "👩‍🔬", "北京", "[SEP]", "<s>", "a,", "no."]


def articles(count, seed=0, longest=30, unanswerable=False):
    """Each has two passages with two questions each. With `unanswerable`, every fourth passage has no answer."""
    draw, found = random.Random(seed), []
    for number in range(2 * count):
        before, middle, after = (" ".join(draw.choices(WORDS, k=draw.randint(1, n))) for n in (longest, 2, longest))
        text, start = f"Q {middle} Z", len(f"{seed}-{number} {before} ")
        answers = [] if unanswerable and number % 4 == 3 else [{"text": text, "answer_start": start}]
        flag = {"is_impossible": not answers} if unanswerable else {}
        qas = [
            {"id": f"{seed}-{number}-{word}", "question": f"{word} is it?", "answers": answers, **flag}
            for word in ("who", "what")
        ]
        found.append({"context": f"{seed}-{number} {before} {text if answers else 'the'} {after}", "qas": qas})
    return [{"title": f"Article {seed}-{n}", "paragraphs": found[2 * n : 2 * n + 2]} for n in range(count)]


def rows_of(listed):
    return [
        {"title": article["title"], "context": paragraph["context"], **question}
        for article in listed
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]


def write_squad(path, listed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"version": "1.1", "data": listed}))
    return Path(path)


def save_reader(folder, kind="wordpiece", model_type=None, **settings):
    import torch
    import transformers

    tokenizer = subwords.tokenizer(kind)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "pad_token_id": tokenizer.pad_token_id}
    model_type = model_type or ("bert" if kind == "wordpiece" else "roberta")
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **sizes | settings)
    with quiet_transformers(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.AutoModelForQuestionAnswering.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return Path(folder)
