"""Real weights from the hub, beside transformers and peft."""

import json
import sys

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch.testing import assert_close

import framework
from framework.cli import lockstep
from tests.support import runs, writers
from tests.support.multimodal import shop, write_json_lines, write_shop
from tests.support.ranks import assert_finished, run_jobs
from tests.support.writers import SGD, on, train, write_chats

pytestmark = [pytest.mark.hub, pytest.mark.timeout(600), pytest.mark.xdist_group("pretrained writers")]

MODELS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "distilbert/distilgpt2", "t5": "google-t5/t5-small"}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PAIRS = [
    ("translate English to German: The house is small.", " Das Haus ist klein."),
    ("Name a colour.", " Blue, as the sky is on a clear day in June."),
    ("What is 2 + 3?", " 5"),
    ("Café hours?", " From 9 to 5."),
]
NO_DROPOUT = {"gpt2": "{resid_pdrop:0.0,embd_pdrop:0.0,attn_pdrop:0.0}", "t5": "{dropout_rate:0.0}", "smol": "null"}


def chats_for(name):
    turns = [[{"role": "user", "content": one}, {"role": "assistant", "content": two}] for one, two in PAIRS]
    if name != "smol":
        return turns
    turns = [[question, answer | {"content": answer["content"].strip()}] for question, answer in turns]
    return [turns[0], [{"role": "system", "content": "Be brief."}, *turns[1], *turns[2]], turns[2], turns[3] + turns[2]]


def job(folder, name, packing):
    """Adapters start at zero, so before any step the model is the pretrained one."""
    words = on(MODELS[name], folder / f"{name}.jsonl", "seq2seq" if name == "t5" else "causal_lm")
    words += [*SGD, "optimizer.lr=0", "model.lora.r=2", f"model.config={NO_DROPOUT[name]}", "training.max_updates=1"]
    return [*words, f"dataset.packing={packing}"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    (folder / "empty.yaml").write_text("training: {seed: 0}\n")
    for name in MODELS:
        write_chats(folder / f"{name}.jsonl", chats_for(name))
    return folder


@pytest.fixture(scope="module")
def three(folder):
    jobs = {f"{name}-{packing}": job(folder, name, packing) for name in MODELS for packing in (True, False)}
    return run_jobs(
        folder, 3, {name: [f"config={folder / 'empty.yaml'}", *words] for name, words in jobs.items()}, deadline=200
    )


@pytest.mark.parametrize("name", MODELS)
def test_losses_and_greedy_texts_are_those_of_each_row_alone(folder, three, name):
    model, tokenizer = writers.load(MODELS[name])
    with torch.no_grad():
        expected = writers.loss_alone(model, tokenizer, chats_for(name)).item()
    for packing in (True, False):
        train(f"run-{packing}", *job(folder, name, packing))
        assert_finished(three[f"{name}-{packing}"])
        for run in (f"run-{packing}", folder / f"{name}-{packing}"):
            losses = {row["split"]: row["loss"] for row in runs.history(run)}
            assert losses == pytest.approx({"train": expected, "val": expected}, abs=1e-4)
    texts = [writers.text_alone(model, tokenizer, messages[:-1]) for messages in chats_for(name)]
    assert [row["text"] for row in writers.predictions("run-True")] == texts
    assert any(texts)


_WITHOUT_LOCKSTEP = """
import json, sys, peft, torch, transformers
sys.modules["framework"] = None
loaded = [peft.AutoPeftModelForCausalLM.from_pretrained("peft")]
loaded.append(transformers.AutoModelForCausalLM.from_pretrained("transformers"))
inputs = transformers.AutoTokenizer.from_pretrained("transformers")("Name a colour.", return_tensors="pt")
torch.save([model(**inputs).logits for model in loaded], "logits.pt")
"""


def test_adapters_resume_exactly_are_small_and_load_without_lockstep(folder, start, tmp_path):
    words = [*on(MODELS["gpt2"], folder / "gpt2.jsonl"), "model.lora={r:8,target_modules:all-linear}"]
    words += ["training.batch_size=2", "training.evaluation_interval=9", "optimizer.lr=3e-3"]
    train("whole", *words, "training.max_updates=3")
    for updates in (1, 3):
        train("run", *words, f"training.max_updates={updates}")
    assert runs.gap("run", "whole") == 0
    trained = sum(tensor.nbytes for tensor in runs.weights("run").values())
    assert trained == 4 * 589_824
    assert (
        sum(file.stat().st_size for file in (tmp_path / "run/checkpoints/update-00000003").iterdir())
        < 4 * trained + 1e6
    )
    base = json.loads((tmp_path / "run/model/model.json").read_text())["base_models"][""]
    assert (base["name"], len(base["revision"])) == (MODELS["gpt2"], 40)
    for format in ("peft", "transformers"):
        assert lockstep.main(["export", "run", "--format", format, "--to", format]) == 0
    start(sys.executable, "-c", _WITHOUT_LOCKSTEP).expect(0, 200)
    ids = torch.tensor([writers.load("transformers")[1].encode("Name a colour.")])
    for theirs in torch.load("logits.pt"):
        assert_close(theirs, framework.load_model("run").module.network(ids).logits, atol=1e-3, rtol=1e-5)


def test_a_base_model_that_is_not_in_the_cache_says_how_to_fetch_it(monkeypatch, tmp_path):
    import huggingface_hub

    write_shop("shop", 16)
    words = [*shop("shop"), "model=image_only", "model.image_encoder.name=resnet18.a1_in1k", "model.lora.r=2"]
    train("run", *words, "dataset.image_processor.size=40", "training.max_updates=2", "loggers=null")
    assert not [name for name in runs.weights("run") if name.endswith("base_layer.weight")]
    write_json_lines("shop/new.jsonl", [{"photo": "0.png", "title": ""}])
    (row,) = writers.predictions("run", "dataset.val=new.jsonl")
    assert framework.load_model("run").predict(image="shop/photos/0.png")["scores"] == pytest.approx(
        row["scores"], abs=1e-5
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(framework.ConfigError, match=r"hf download timm/resnet18\.a1_in1k --revision \w{40}"):
        framework.load_model("run")


def test_smolvlm_gives_the_librarys_loss_on_a_photograph_and_adapters_lower_it():
    import transformers

    Image.fromarray(load_sample_image("china.jpg")).save("temple.jpg")
    asked = [
        {"role": "user", "content": "<image>What is this?"},
        {"role": "assistant", "content": "A temple by a lake."},
    ]
    rows = [
        {"messages": [*asked, *chats_for("smol")[2]], "images": ["temple.jpg"]},
        {"messages": chats_for("smol")[3], "images": []},
    ]
    write_json_lines("rows.jsonl", rows)
    words = [
        *on(SMOLVLM, "rows.jsonl", "image_to_text"),
        "dataset.image_options={do_image_splitting:false}",
        "model.lora=true",
    ]
    after = train("run", *words)["val"]["loss"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with torch.no_grad():
        processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
        expected = writers.loss_with_images(model, processor, rows, ".")
    assert next(row["loss"] for row in runs.history("run") if row["split"] == "train") == pytest.approx(
        expected, abs=1e-4
    )
    assert after < expected - 0.02
