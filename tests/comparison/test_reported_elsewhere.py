"""Situations from the public bug reports of other frameworks."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import framework
from framework.data.processors.image_io import read_image
from tests.comparison.cases import AVERAGED, STOP, kinds, write_config
from tests.step.test_awkward_models import TEXTS, save_checkpoint
from tests.support import runs
from tests.support.generated import write_photos
from tests.support.multimodal import contents, prepared, write_json_lines
from tests.support.ranks import assert_finished, run_jobs

WHOLE = {"val_fraction": 0, "test_fraction": 0}


def own(key, name, arguments=""):
    return f"{key}={{_target_:lab.reported.{name}{',' * bool(arguments)}{arguments}}}"


def train(*words, kind="linear", name="run", fault=""):
    return runs.train(name, *words, config=write_config(kind, Path.cwd()), fault=fault)


def interrupted(*words, kind="linear"):
    with pytest.raises(framework.Interrupted):
        train(*words, kind=kind, fault=STOP)
    return train(*words, kind=kind)


@pytest.mark.parametrize(
    "words",
    [
        own("callbacks.it", "AddsGroup", "late:false"),
        own("callbacks.it", "Unfreezes", "adds:false"),
        own("callbacks.it", "SetsRate"),
        own("optimizer", "CountsInState"),
        own("optimizer", "Wrapping", "lr:0.05") + " scheduler=warmup_cosine",
        "scheduler={_target_:transformers.get_linear_schedule_with_warmup,num_warmup_steps:2,num_training_steps:9}",
        *(own("model", name) for name in ("Forces", "Queue", "LateBuffer", "Counting", "compiled_inside")),
        own("optimizer", "CountsItself"),
        own("model", "Queue") + f" {AVERAGED[0]}",
        own("dataset.train", "Named") + " training.num_workers=1",
        own("model", "Unpacking") + " " + own("dataset.collate_fn", "pack", "_partial_:true"),
    ],
)
def test_it_resumes_exactly_and_its_export_scores_the_same(words):
    train(*words.split(), kind="frozen", name="whole")
    result = interrupted(*words.split(), kind="frozen")
    assert runs.gap("whole", "run") == 0
    if "Unpacking" not in words:
        inputs, targets = kinds.held_out().tensors
        loss = torch.nn.functional.cross_entropy(framework.load_model("run", trust=True).module(inputs), targets)
        assert loss.item() == pytest.approx(result["val"]["loss"], abs=1e-6)


def test_a_scheduler_of_timm_is_told_the_epoch():
    interrupted(
        "scheduler={_target_:timm.scheduler.CosineLRScheduler,t_initial:3,interval:epoch}", "training.log_interval=3"
    )
    assert [line["lr"] for line in runs.history("run") if "lr" in line] == pytest.approx([0.1, 0.075, 0.025])


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (own("callbacks.it", "Unfreezes", "adds:true"), r"requires_grad_\(True\) is enough"),
        (own("model", "InAList"), "blocks keeps layers in a plain list"),
        (own("model", "LateLayer"), "made late.weight, late.bias in the first update"),
        ("scheduler={_target_:timm.scheduler.PlateauLRScheduler}", "Use scheduler=plateau"),
    ],
)
def test_refusals(words, remedy):
    with pytest.raises(framework.ConfigError, match=remedy):
        train(words, kind="frozen")


def test_a_group_that_was_added_midway_is_not_lost_in_silence():
    with pytest.raises(framework.ConfigError, match="Add it in a callback's on_start"):
        interrupted(own("callbacks.it", "AddsGroup", "late:true"))


def test_a_dataset_that_changes_as_it_is_read_is_named(capsys):
    train(own("dataset.train", "Mutating"))
    assert "two readings" in capsys.readouterr().err


def test_a_model_that_gives_its_loss_only_in_training_is_scored_by_its_metrics():
    losses = "losses={cross_entropy:null,own:{_target_:framework.losses.ModelLoss}}"
    assert train(own("model", "LossInTraining"), losses)["val"].keys() == {"accuracy", "num_samples"}


def test_an_averaged_spectral_norm_stays_near_one():
    train(*AVERAGED, "optimizer.lr=1", kind="spectral_norm")
    assert torch.linalg.matrix_norm(framework.load_model("run", trust=True).module[1].weight, 2) < 1.05


def test_a_prefix_on_every_name_is_pointed_out():
    weights = kinds.model("frozen").state_dict()
    save_file({f"module.{name}": tensor + 1 for name, tensor in weights.items()}, "theirs.safetensors")
    words = ["checkpoint.init_from=theirs.safetensors", "checkpoint.init_mapping={module:null}"]
    with pytest.raises(framework.ConfigError, match=words[1]):
        train(words[0], kind="frozen")
    train(*words, kind="frozen")
    assert torch.equal(runs.weights("run")["1.weight"], weights["1.weight"] + 1)


@pytest.mark.ranks
def test_on_two_ranks(tmp_path):
    config = f"config={write_config('linear', tmp_path)}"
    jobs = {
        "transposed": [config, own("model", "Transposed"), "backend=fsdp"],
        "reentrant": [config, own("model", "Reentrant"), "backend=ddp", "backend.bucket_mb=0.0001"],
        "codebook": [config, own("model", "Codebook")],
        "hooked": [config, own("model", "Hooked"), "training.micro_batch_size=null"],
        "hooked_fsdp": [config, own("model", "Hooked"), "backend=fsdp"],
    }
    outcomes = run_jobs(tmp_path, 2, jobs)
    assert_finished(outcomes["transposed"])
    train(own("model", "Transposed"))
    assert runs.gap("run", "transposed") < 1e-5
    assert "use_reentrant=False" in outcomes["reentrant"][0]["error"]
    assert "would drop the gradient hooks of first.weight" in outcomes["hooked_fsdp"][0]["error"]
    assert "has gradient hooks, so its result depends" in Path("hooked/logs/rank0.log").read_text()
    assert "the workers hold different values of codes" in outcomes["codebook"][0]["error"]


def test_a_causal_classifier_with_another_pad_token_and_numbered_classes_in_another_order():
    import transformers

    sizes = {"vocab_size": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5, "num_labels": 3}
    config = transformers.GPT2Config(**sizes, pad_token_id=15, bos_token_id=15, eos_token_id=15)
    tokenizer = save_checkpoint(network := transformers.GPT2ForSequenceClassification(config).eval())
    write_json_lines("rows.jsonl", [{"text": "a", "label": label} for label in range(3)])
    words = ["dataset=annotations", "dataset.train=rows.jsonl", "dataset.classes=[2,0,1]", "model=transformers"]
    run = framework.train(None, [*words, "model.name=saved", "optimizer.lr=0", "training.max_updates=1"]).save_dir
    rows = framework.load_model(run).predict_batch([{"text": text} for text in TEXTS])
    expected = torch.cat([network(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    torch.testing.assert_close(torch.tensor([row["scores"] for row in rows]), expected[:, [2, 0, 1]])


def test_texts_that_look_like_no_value_or_hold_control_characters_stay():
    texts = ["null", "None", "007", "a\u2028b"]
    Path("data").mkdir()
    Path("data/train.csv").write_text("text,label\n" + "".join(f"{text},{len(text)}\n" for text in texts))
    for builder in (
        prepared(train="data/train.csv", **WHOLE),
        prepared(framework.data.HuggingFace, name="data", **WHOLE),
    ):
        assert [item["text"] for item in contents(builder)["train"]] == texts


def test_a_class_that_a_split_lacks_moves_no_number():
    write_photos(Path("root/train"), ("blue", "green", "red"), 2)
    (write_photos(Path("root/val"), ("blue", "red"), 1) / "green").mkdir()
    Path("root/train/runs").mkdir()
    builder = prepared(framework.data.ImageFolder, root="root", image_processor=framework.data.ImageProcessor(1))
    assert [item["targets"] for item in contents(builder)["val"]] == [0, 2]


def test_several_frames_damaged_exif_and_wrong_endings():
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    red.save("a.jpg", "MPO", save_all=True, append_images=[blue])
    red.save("b.gif", save_all=True, append_images=[blue])
    red.save("c.png", exif=b"Exif\0\0garbage!")
    red.save("d.jpg", "WEBP")
    for path in Path().glob("?.*"):
        assert read_image(path).getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=2)


def test_a_head_of_one_logit_is_exported_as_it_is():
    import transformers

    sizes = {"vocab_size": 16, "n_embd": 16, "n_layer": 1, "n_head": 2, "num_labels": 1, "pad_token_id": 15}
    save_checkpoint(transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes)))
    write_json_lines("rows.jsonl", [{"text": "a", "label": label} for label in range(2)])
    words = ["dataset=annotations", "dataset.train=rows.jsonl", "model=transformers", "model.name=saved"]
    words += ["model.config={num_labels:1}", "losses.cross_entropy._target_=framework.losses.BinaryCrossEntropy"]
    run = framework.train(None, [*words, "training.max_updates=1"]).save_dir
    assert framework.load_model(run).module.network.score.out_features == 1


def test_what_may_leak_or_change_its_meaning_is_pointed_out(capsys):
    def rows(labels):
        write_json_lines("rows.jsonl", [{"text": f"a w{n}", "label": labels[n % 2]} for n in range(20)])

    def output(*more):
        words = ["dataset=annotations", "dataset.train=rows.jsonl", "model=text_only", "env.save_dir=run"]
        framework.train(None, [*words, "model/text_encoder=bag_of_words", "training.max_updates=1", *more])
        return capsys.readouterr().err

    rows(["cat", "dog"])
    assert "Warning" not in output()
    recut = ["run_type=test", "dataset.test_fraction=0.5"]
    with pytest.raises(framework.ConfigError, match=r"another dataset\.test_fraction\. A split"):
        output(*recut)
    assert "another dataset.test_fraction. A split" in output(*recut, "checkpoint.resume=force")
    with pytest.raises(framework.ConfigError, match=r"Order yours in dataset\.classes: cat, dog\."):
        output("env.save_dir=second", "checkpoint.init_from=run", "dataset.classes=[dog,cat]")
    Path("lone").mkdir()
    Path("lone/w.safetensors").write_bytes(Path("run/model/model.safetensors").read_bytes())
    with pytest.raises(framework.ConfigError, match="may stand for other words"):
        output("env.save_dir=third", "checkpoint.init_from=lone/w.safetensors")
    rows(["dog", "fox"])
    with pytest.raises(framework.ConfigError, match=r"(?s)classes have changed.*checkpoint\.init_from=.*run"):
        output("checkpoint.resume=force", "training.max_updates=2")
    output("env.save_dir=fourth", "checkpoint.init_from=run")
