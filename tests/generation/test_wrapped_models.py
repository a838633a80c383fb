"""A user's module that holds a language model keeps what the language model has by itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import framework
from framework.cli import lockstep
from tests.support import runs, writers
from tests.support.writers import SGD, conversations, on, train, write_chats

WRAPPERS = """
import torch, framework

class Holder(torch.nn.Module):
    def __init__(self, language_model):
        super().__init__()
        self.inner, self.scale = language_model, torch.nn.Parameter(torch.ones(()))
    def forward(self, batch):
        output = self.inner(batch)
        return output if "generation" in batch else {"token_loss": output["token_loss"] * self.scale.detach()}

class Builder(Holder):
    def __init__(self, name: str): super().__init__(framework.models.CausalLM(name))
"""
LORA = "{r:4,target_modules:all-linear}"


@pytest.mark.parametrize(
    "model",
    [
        "{_target_:wrappers.parts.Holder,lora:LORA,language_model:{_target_:framework.models.CausalLM,name:BASE}}",
        "{_target_:wrappers.parts.Holder,language_model:{_target_:framework.models.CausalLM,name:BASE,lora:LORA}}",
        "{_target_:wrappers.parts.Builder,lora:LORA,name:BASE}",
    ],
    ids=["lora on the holder", "lora on the part", "built in code"],
)
def test_it_keeps_small_checkpoints_infer_and_the_peft_export(models, capsys, model):
    import peft

    Path("wrappers").mkdir()
    Path("wrappers/parts.py").write_text(WRAPPERS)
    base = Path(shutil.copytree(models / "llama", "base")).resolve()
    write_chats("rows.jsonl", conversations(6, turns=2))
    words = [word for word in on(base, "rows.jsonl") if not word.startswith("model")]
    words += [*SGD, "training.max_updates=3", "generation.max_new_tokens=6", f"dataset.tokenizer={base}"]
    train("plain", *words, "model=causal_lm", f"model.name={base}", f"model.lora={LORA}")
    train("run", *words, "env.user_dir=wrappers", f"model={model}".replace("LORA", LORA).replace("BASE", str(base)))

    saved = {name.removeprefix("inner."): value for name, value in runs.weights("run").items() if name != "scale"}
    assert all("lora_" in name for name in saved)
    assert runs.gap("plain", saved) < 1e-6
    sizes = [sum(file.stat().st_size for file in Path(run).glob("checkpoints/*/*.distcp")) for run in ("run", "plain")]
    assert sizes[0] < 1.1 * sizes[1]

    moved = [] if "Builder" in model else [f"--base={shutil.move(base, 'moved')}"]
    capsys.readouterr()
    assert lockstep.main(["infer", "run", "--trust", "--text=a cat", *moved]) == 0
    plain = framework.load_model("plain", base="moved" if moved else None)
    assert json.loads(capsys.readouterr().out) == plain.predict(text="a cat")

    assert lockstep.main(["export", "run", "--trust", "--format=peft", "--to=peft", *moved]) == 0
    assert "It leaves out the parameters of your own module: scale" in capsys.readouterr().out
    theirs, ids = peft.PeftModel.from_pretrained(writers.load(models / "llama")[0], "peft"), torch.tensor([[5, 90, 17]])
    torch.testing.assert_close(theirs(ids).logits, plain.module.network(ids).logits)
