"""The races' inputs: models of real shapes with random weights, GSM8K as chats, and photographs of ImageNet's size."""

import gzip
import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

TOKENIZERS = {"bert": "google-bert/bert-base-uncased", "llama": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_LLAMAS = {  # Llama 3.2 1B and SmolLM2-135M, with the size of their vocabularies.
    "llama1b": ((2048, 8192, 16, 32, 8), 128256),
    "llama135m": ((576, 1536, 30, 9, 3), 49152),
}
_TINY = (32, 64, 1, 2, 1)
_PHOTOGRAPHS, _COPIES = 60, 320


def make_inputs(names: set[str], data: Path, folder: Path, small: bool) -> None:
    makers = {"bert": _model, "llama1b": _model, "llama135m": _model, "photos": _photographs, "gsm8k.jsonl": _chats}
    with ProcessPoolExecutor(1 if small else len(makers)) as pool:
        jobs = [pool.submit(makers[name], data, folder / name, small) for name in names if not (folder / name).exists()]
        for job in jobs:
            job.result()


def _model(data: Path, target: Path, small: bool) -> None:
    import torch
    import transformers

    kind = "bert" if target.name == "bert" else "llama"
    copy = data / "tokenizers" / kind
    if kind == "bert":
        network = transformers.BertModel(transformers.BertConfig(**dict(zip(_SIZES, _TINY[: 4 * small], strict=False))))
    else:
        sizes, vocabulary = (_TINY, 49152) if small else _LLAMAS[target.name]
        tokens = {"vocab_size": vocabulary, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
        config = transformers.LlamaConfig(
            **dict(zip(_SIZES, sizes, strict=True)), **tokens, tie_word_embeddings=True, max_position_embeddings=8192
        )
        with torch.device("cpu" if small else "cuda"):
            network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(target)
    transformers.AutoTokenizer.from_pretrained(copy if copy.exists() else TOKENIZERS[kind]).save_pretrained(target)


def _photographs(data: Path, target: Path, small: bool) -> None:
    """Grain gives them the file size of a camera's. Copies differ in a last byte, so that each is a sample."""
    from PIL import Image

    grain = Image.merge("RGB", [Image.effect_noise((500, 375), 40)] * 3)
    files = sorted(data.glob("flowers/flower_photos/*/*.jpg"))
    for file in files[:: max(1, len(files) // _PHOTOGRAPHS)]:
        (folder := target / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.blend(Image.open(file).convert("RGB").resize(grain.size), grain, 0.12).save(
            folder / file.name, quality=95
        )
        content = (folder / file.name).read_bytes()
        for copy in range(0 if small else _COPIES):
            (folder / f"{copy}-{file.name}").write_bytes(content + str(copy).encode())


def _chats(data: Path, target: Path, small: bool) -> None:
    with gzip.open(data / "gsm8k/train.jsonl.gz", "rt") as file:
        rows = [{"prompt": row["question"], "completion": row["answer"]} for row in map(json.loads, file)]
    target.write_text("".join(json.dumps(row) + "\n" for row in rows[: 100 if small else 4000]))
