"""A random language model with a tokenizer of bytes, whose chat template a test writes itself."""

from pathlib import Path

import torch

import framework
from tests.support import writers
from tests.support.multimodal import prepared, write_json_lines

ANSWERS = {"sky?": "blue", "grass?": "green", "coal?": "black", "snow?": "white"}
BY_HEART = ["training.max_updates=80", "optimizer.lr=1e-2"]
EXPERTS = {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}


def template(answer="{{ m.content }}", opening="", head=""):
    return (
        head + "{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + opening + "{% endif %}"
    )


def tokenizer(chat_template=None, special=()):
    """</s> is 256, and the `special` tokens follow it."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({sign: number for number, sign in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>", *special, "<s>", "<|turn|>", "<|done|>"])
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": chat_template or template()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def save(chat_template=None, special=(), kind="llama", **config):
    """Into the folder `base`."""
    import transformers

    own = tokenizer(chat_template, special)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": len(own)}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 256, "bos_token_id": None}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | config))
    model.save_pretrained("base")
    own.save_pretrained("base")
    return model.eval(), own


def chats(answers=ANSWERS, **beside_the_answer):
    return [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer} | beside_the_answer]
        for question, answer in answers.items()
    ]


def write(rows):
    """Each is a row, or its messages."""
    write_json_lines("rows.jsonl", [{"messages": row} if isinstance(row, list) else row for row in rows or chats()])


def train(*words, rows=None, folder="run", kind="causal_lm"):
    """By default at a rate of 0, so that the loss is the base model's."""
    write(rows)
    usual = ["optimizer.lr=0", "training.batch_size=4", "training.evaluation_interval=1000"]
    usual.append("generation.max_new_tokens=32")
    return writers.train(folder, *writers.on(Path("base").absolute(), "rows.jsonl", kind), *usual, *words)


def read(rows=None, file="rows.jsonl", **arguments):
    if file == "rows.jsonl":
        write(rows)
    needs = framework.models.CausalLM.data_needs(str(Path("base").absolute()))
    return prepared(framework.data.Chat, train=file, val_fraction=0, test_fraction=0, model_needs=needs, **arguments)


def texts(builder, row=0):
    """The text of a row as the model reads it in training, and of its scored tokens."""
    item, decode = builder.load("train")[row], builder.processor.format.tokenizer.decode
    return decode([*item["input_ids"], item["targets"][-1]]), decode(item["targets"][item["targets"] != -100])


def written(folder="run"):
    return [row["text"] for row in framework.load_model(folder).predict_batch([{"text": own} for own in ANSWERS])]


def loss(model, tokenizer, chats, **options):
    """transformers' own, over the tokens of the last answers."""
    total = count = 0
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt", **options)["input_ids"]
        start = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, **options)["input_ids"])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
        total += model(ids, labels=labels).loss * (ids.shape[1] - start)
        count += ids.shape[1] - start
    return total / count
