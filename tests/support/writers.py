"""Tiny models that write, conversations for them, and what transformers makes of each row alone."""

from pathlib import Path

import numpy as np
import torch

import framework
from tests.support import runs
from tests.support.multimodal import COLOURS, paint, write_json_lines

CHATML = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "café", "far", "and", "fast"]
LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 256}
# What a tiny model of a family needs beside LLAMA, or what makes its own kind of attention or logits show.
FAMILY_SETTINGS = {
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "gemma3_text": {"sliding_window": 4, "head_dim": 8},
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "granite": {"logits_scaling": 3.0},
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8, "attn_logit_softcapping": None},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 32},
    "mamba": {"state_size": 4},
}
WRITES = ["dataset=chat", "objective=language_model", "loggers=null", "generation.max_new_tokens=6"]
SGD = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0.1"]


def tokenizer(template=CHATML, **more):
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = ["<|pad|>", "<|end|>", "<|start|>", "<|stop|>", "<image>"]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join([*WORDS, *WORDS, *COLOURS]), "user\nassistant\n"], trainer)
    tokens = {"pad_token": "<|pad|>", "eos_token": "<|end|>", **more}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens)


def save_models(folder):
    """llama has a chat template, gpt2 and t5 have none, and llava reads images."""
    import transformers as library

    from framework.utils.pretrained import quiet_transformers

    torch.manual_seed(0)
    ids = {"vocab_size": len(tokenizer()), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    llama = library.LlamaConfig(**LLAMA, **ids)
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "initializer_range": 0.2}
    gpt2 = library.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=128, **still, **ids)
    t5 = library.T5Config(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, dropout_rate=0.0, **ids)
    t5.decoder_start_token_id = 0
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = library.CLIPVisionConfig(image_size=16, patch_size=8, **sizes)
    llava = library.LlavaConfig(vision_config=vision, text_config=llama, image_token_index=4, vision_feature_layer=-1)
    images = library.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    bert = library.BertConfig(vocab_size=ids["vocab_size"], **sizes)
    saved = {
        "llama": (library.LlamaForCausalLM(llama), tokenizer()),
        "gpt2": (library.GPT2LMHeadModel(gpt2), tokenizer(None)),
        "t5": (library.T5ForConditionalGeneration(t5), tokenizer(None)),
        "bert": (library.BertModel(bert), tokenizer(None)),
        "llava": (
            library.LlavaForConditionalGeneration(llava),
            library.LlavaProcessor(images, tokenizer(None), chat_template=CHATML, **options),
        ),
    }
    with quiet_transformers():
        for name, parts in saved.items():
            for part in parts:
                part.save_pretrained(Path(folder) / name)


def conversations(count, turns=1, seed=0):
    random = np.random.default_rng(seed)

    def turn(role):
        return {"role": role, "content": " ".join(random.choice(WORDS, random.integers(1, 9)))}

    return [
        [turn(role) for _ in range(1 + number % turns) for role in ("user", "assistant")] for number in range(count)
    ]


def write_chats(path, chats):
    write_json_lines(path, [{"messages": messages} for messages in chats])
    return chats


def write_pictures(folder, count=8):
    """Rows with no image, one and two. Of each four, the last two have none."""
    rows, random = [], np.random.default_rng(0)
    for number, messages in enumerate(conversations(count, turns=2)):
        names = [f"{number}-{side}.png" for side in range([1, 2, 0, 0][number % 4])]
        for name in names:
            paint(Path(folder) / name, COLOURS[number % 8], random)
        for message in messages[::2][: len(names)]:
            message["content"] = "<image>" + message["content"]
        rows.append({"messages": messages, "images": names})
    write_json_lines(Path(folder) / "pictures.jsonl", rows)
    return rows


def on(name, file, kind="causal_lm"):
    """The overrides that train and validate on one file."""
    return [*WRITES, f"model={kind}", f"model.name={name}", f"dataset.train={file}", f"dataset.val={file}"]


def train(folder, *words):
    return framework.train(None, ["training.max_updates=1", *words, f"env.save_dir={folder}"])


def predictions(folder, *words):
    found = framework.train(f"{folder}/config.yaml", ["run_type=predict", "prediction.split=val", *words])
    return runs.json_lines(found.save_dir / "predictions" / "val.jsonl")


def prompt_ids(tokenizer, messages):
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return tokenizer(messages[0]["content"]).input_ids


def labelled(tokenizer, messages, is_seq2seq=False):
    """Tokens and labels by another way than the product's: each answer with its end mark, after its prompt's tokens."""
    answers = [tokenizer(own["content"], add_special_tokens=False).input_ids for own in messages]
    if not tokenizer.chat_template:
        prompt, answer = prompt_ids(tokenizer, messages), [*answers[1], tokenizer.eos_token_id]
        return (prompt, answer) if is_seq2seq else (prompt + answer, [-100] * len(prompt) + answer)
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    labels = [-100] * len(ids)
    for number in (number for number, own in enumerate(messages) if own["role"] == "assistant"):
        start = len(prompt_ids(tokenizer, messages[:number]))
        labels[start : start + len(answers[number]) + 1] = ids[start : start + len(answers[number]) + 1]
    return ids, labels


def load(name):
    import transformers

    is_seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)


def loss_alone(model, tokenizer, chats):
    total, tokens = 0, 0
    for messages in chats:
        ids, labels = (torch.tensor([own]) for own in labelled(tokenizer, messages, model.config.is_encoder_decoder))
        count = int((labels != -100).sum())
        total, tokens = total + count * model(input_ids=ids, labels=labels).loss, tokens + count
    return total / tokens


def text_alone(model, tokenizer, messages, ends=None, **options):
    ids = torch.tensor([prompt_ids(tokenizer, messages)])
    options |= {"eos_token_id": ends} if ends else {}
    written = model.generate(ids, attention_mask=torch.ones_like(ids), **{"max_new_tokens": 6, **options})[0]
    text = tokenizer.decode(written[1 if model.config.is_encoder_decoder else ids.shape[1] :])
    for mark in (tokenizer.pad_token, tokenizer.eos_token, tokenizer.bos_token, tokenizer.unk_token):
        text = text.replace(mark or "", "")
    return text.removesuffix(tokenizer.decode(written[-1]) if ends and written[-1] in ends else "").strip()


def with_images(processor, row, folder, opens_answer=False):
    """The inputs of a vision-language model for one row."""
    from PIL import Image

    def as_parts(message):
        text = message["content"].removeprefix("<image>")
        return message | {
            "content": [{"type": "image"}] * (text != message["content"]) + [{"type": "text", "text": text}]
        }

    text = processor.apply_chat_template(list(map(as_parts, row["messages"])), add_generation_prompt=opens_answer)
    count = sum("<image>" in message["content"] for message in row["messages"])
    images = [Image.open(Path(folder) / name).convert("RGB") for name in row["images"][:count]]
    return processor(text=text, images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def loss_with_images(model, processor, rows, folder, after_the_mark=1):
    total, tokens = 0, 0
    for row in rows:
        inputs, messages = with_images(processor, row, folder), row["messages"]
        labels = torch.full_like(inputs["input_ids"], -100)
        for number in (number for number, own in enumerate(messages) if own["role"] == "assistant"):
            start = with_images(processor, row | {"messages": messages[:number]}, folder, True)["input_ids"].shape[1]
            end = with_images(processor, row | {"messages": messages[: number + 1]}, folder)["input_ids"].shape[1]
            labels[0, start : end - after_the_mark] = inputs["input_ids"][0, start : end - after_the_mark]
        count = int((labels != -100).sum())
        total, tokens = total + count * float(model(**inputs, labels=labels).loss.detach()), tokens + count
    return total / tokens
