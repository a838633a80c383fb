"""Runs of each kind of data that a release left unfinished, with their data and what they would have ended with.

Run as a module with that release's code, this stores them. A folder that has been stored is never made again.
"""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest import mock

import framework
from framework.utils.files import FORMAT_VERSION
from tests.releases import tasks
from tests.support import generated, multimodal, runs, tables, writers

ROOT = "/tmp/lockstep-release"  # Where the stored files say that they lie.
STOP_AT = 3
_PROJECT = Path(__file__).with_name("format-1-stopped") / "pinned"

_COMMON = "training.max_updates=6 training.batch_size=8 training.device=cpu loggers=null env.data_dir=cache"
_IMAGES = "model=mlp model.hidden=[2] dataset.image_processor.size=4"
_WRITES = "objective=language_model model=causal_lm generation.max_new_tokens=4"
_CHAT = f"{_WRITES} model.name=data/llama dataset=chat dataset.train=data/chats.jsonl scheduler=warmup_cosine"
_GPT = "{model_type:gpt2,n_embd:4,n_layer:1,n_head:1,n_positions:16}"
_SHOP = "dataset=annotations dataset.root=data/shop dataset.train=items.csv"
_BERT = "{hidden_size:4,num_hidden_layers:1,num_attention_heads:1,intermediate_size:4,max_position_embeddings:128}"
COMMANDS = {
    "lora": f"{_CHAT} model.lora={{r:2,lora_dropout:0.1}}",
    "chat": f"{_CHAT} training.micro_batch_size=3",
    "text": f"{_WRITES} model.config={_GPT} dataset=text dataset.train=data/texts dataset.max_length=16",
    "table": "dataset=table dataset.train=data/houses.csv dataset.target=price model=tabular objective=regression "
    "model.table_encoder.size=4 model.table_encoder.embedding_size=2 model.table_encoder.blocks=1",
    "shards": f"{_IMAGES} dataset=shards dataset.train=data/shards/train-*.tar dataset.val=data/shards/val-000.tar",
    "annotations": f"{_SHOP} dataset.images=photos dataset.columns={{image:photo,text:title,label:category}} "
    "dataset.val_fraction=0.25 dataset.image_processor.size=8 model=cnn_lstm model.size=4 "
    "model.image_encoder.channels=[2] model.text_encoder.size=4 model.text_encoder.word_size=4",
    "encoder": f"{_SHOP} dataset.columns={{text:title,label:category}} dataset.folds=3 dataset.fold=1 model=text_only "
    f"model.text_encoder.name=null model.text_encoder.config={_BERT}",
    "folder": f"{_IMAGES} dataset=image_folder dataset.root=data/photos batch_transforms=mixup",
    "sounds": "dataset=audio_folder dataset.root=data/sounds model=audio_only model.audio_encoder.channels=[2] "
    "dataset.audio_processor.mels=8",
    "splits": "env.user_dir=pinned dataset=splits dataset.train={_target_:pinned.parts.Items,size:30} "
    "dataset.val_fraction=0.2 model={_target_:pinned.parts.Net,num_classes:3} "
    "scheduler={_target_:torch.optim.lr_scheduler.StepLR,step_size:2,gamma:0.5} optimizer.lr=0.05",
    "average": "dataset=digits model=mlp model.hidden=[2] model.dropout=0.2 optimizer=adam scheduler=multi_step "
    "scheduler.milestones=[4] callbacks.average._target_=framework.training.EMA",
    "gan": "dataset=digits model=gan model.hidden=[2] model.latent_size=2 update_rule=adversarial "
    "update_rule.latent_size=2 optimizer=adam",
    "distillation": "dataset=digits model=mlp model.hidden=[2] update_rule=distillation "
    "update_rule.teacher=ends/average",
    **tasks.COMMANDS,
}
# What the changelog tells users to add to a command of 0.1.0.
_UPGRADES = {"splits": "dataset.val_from=${dataset.train} scheduler.interval=update"}
QUESTIONS = {
    "lora": {"text": "the cat sat"},
    "table": {"area": 80.5, "rooms": 2, "town": "Birch", "sold": "2020-03-04", "tax": 0.02},
    "encoder": {"text": "a large old thing"},
    **tasks.QUESTIONS,
}
SEARCH = [
    *("-m", "config=digits", "model=mlp", "model.hidden=[2]", "training.max_updates=2", "training.device=cpu"),
    *("loggers=null", "env.data_dir=cache", "optimizer.lr=tag(log,interval(1e-4,1e-1))", "--draws=3"),
    *("--sampler=tpe", "--at-once=1"),
]


def words(name, version=1):
    upgrade = _UPGRADES.get(name, "") if version > 1 else ""
    return f"{_COMMON} {COMMANDS[name]} {upgrade}".split()


def stored(version):
    return Path(__file__).with_name(f"format-{version}-midway")


def expected(version):
    """What each run would have ended with, by its name, and the values of the search's trials under "search"."""
    return json.loads((stored(version) / "expected.json").read_text())


def restore(version, *names):
    """Copy the named entries into the current folder, as if they had been made there."""
    for name in names:
        shutil.copytree(stored(version) / name, name)
    shutil.copytree(_PROJECT, "pinned")
    for path in Path().rglob("*"):
        if path.suffix in (".json", ".yaml"):
            path.write_text(path.read_text().replace(ROOT, os.getcwd()))


def _write_data():
    import torch
    import transformers

    tokenizer = writers.tokenizer()
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, **ids, initializer_range=0.2, tie_word_embeddings=True)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained("data/llama")
    chats = writers.write_chats("data/chats.jsonl", writers.conversations(40, turns=2))
    Path("data/texts").mkdir()
    for number in range(8):
        lines = [message["content"] for chat in chats[number::8] for message in chat]
        Path(f"data/texts/{number}.txt").write_text("\n".join(lines))
    multimodal.write_csv("data/houses.csv", tables.houses(80))
    tables.write_shards("data/shards", shards=2, each=6)
    multimodal.write_shop("data/shop", 24)
    shutil.rmtree("data/shop/features")
    generated.write_photos(Path("data/photos"), each=8)
    tables.write_sounds("data/sounds", each=6)
    tasks.write_data()


def _train_until_stopped(name):
    from framework.training.state import Progress

    advance = Progress.advance

    def advance_then_stop(progress, ends_epoch):
        advance(progress, ends_epoch)
        if progress.update == STOP_AT:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(Progress, "advance", advance_then_stop), suppress(framework.Interrupted):
        framework.train(None, words(name, FORMAT_VERSION))
    (folder,) = Path("runs").iterdir()
    return folder


def _store_search(target):
    from framework.cli import train
    from framework.sweeps.search import Search

    assert train.main([*SEARCH, "--folder", "whole"]) == 0
    with mock.patch.object(Search, "_is_drawn", lambda search, ledger: len(search._points(ledger)) >= 2):
        assert train.main(SEARCH) == 0
    unneeded = (".live", "logs", "code", "orders", "tensorboard", "checkpoints", "best", "output")
    shutil.copytree("sweeps", target / "sweeps", ignore=shutil.ignore_patterns(*unneeded))
    shutil.copytree("whole/trials/003/model", target / "ends" / "search" / "model")
    return [trial["values"] for trial in json.loads(Path("whole/sweep.json").read_text())["trials"]]


def save(target):
    _write_data()
    shutil.copytree(_PROJECT, "pinned")
    ends = {}
    for name in COMMANDS:
        whole = framework.train(None, [*words(name, FORMAT_VERSION), f"env.save_dir=ends/{name}"]).save_dir
        shutil.copytree(whole / "model", target / "ends" / name / "model")
        folder = _train_until_stopped(name)
        shutil.copytree(folder, target / folder, ignore=shutil.ignore_patterns(".live", "logs"))
        shutil.rmtree(folder)
        ends[name] = {"folder": str(folder), "result": runs.result(whole)}
        if name in QUESTIONS:
            ends[name]["answer"] = framework.load_model(whole).predict(**QUESTIONS[name])
    ends["search"] = _store_search(target)
    shutil.copytree("data", target / "data")
    for path in target.rglob("run.json"):  # Nothing of the machine that made them.
        record = json.loads(path.read_text())
        for start in record["starts"]:
            start |= {"host": "node1", "command": ["train"], "packages": {}}
        path.write_text(json.dumps(record, indent=2) + "\n")
    (target / "expected.json").write_text(json.dumps(ends, indent=2) + "\n")


if __name__ == "__main__":
    stored(FORMAT_VERSION).mkdir()
    os.mkdir(ROOT)
    os.chdir(ROOT)
    try:
        save(stored(FORMAT_VERSION))
    finally:
        shutil.rmtree(ROOT)
