"""The docs' commands and files work as written, and the docs name what exists."""

import io
import json
import re
import runpy
import shlex
import sys
from argparse import Namespace
from contextlib import chdir, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import framework
from framework.cli import lockstep, train
from framework.cli.arguments import split_experiment
from framework.config import projects
from framework.config.composition.compose import compose
from tests.support import docs, runs
from tests.support.generated import fashion_files
from tests.support.multimodal import shop
from tests.support.processes import BIN, ROOT, free_port, wait_until
from tests.support.stand_ins import offline, write_all

NO_FLAGS = dict.fromkeys(("config_path", "config_name", "config_dir"))
GROUPS = (
    "dataset",
    "model",
    "model/image_encoder",
    "model/text_encoder",
    "model/audio_encoder",
    "model/video_encoder",
    "batch_transforms",
    "optimizer",
    "scheduler",
    "metrics",
)
SHIPPED_OPTIONS = [
    f"{group}={option}" for group in GROUPS for option in projects.group_options(group, projects.search_path([]))
]


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("generated")):
        write_all()
    return folder


@pytest.fixture
def stand_ins(generated, tmp_path, server):
    """For a command's words, the overrides that put generated data and tiny encoders in place of the real."""
    for entry in generated.iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    checksums = ",".join(f"{name}:'{server.offer(name, content)[1]}'" for name, content in fashion_files().items())
    fashion = [f"dataset.url={server.url}", f"dataset.checksums={{{checksums}}}", "env.data_dir=downloads"]

    def overrides(words):
        if "=fashion_mnist" in " ".join(words):
            return fashion
        is_a_run = "training.max_updates=2" in words and not any(word.startswith("-") for word in words)
        return (
            offline(*split_experiment(Namespace(overrides=words, **NO_FLAGS))) if is_a_run and "=" in words[0] else []
        )

    return overrides


@pytest.mark.parametrize("page", docs.PAGES, ids=docs.name_of)
def test_each_page_runs_from_top_to_bottom(page, stand_ins):
    programs = {"train": train.main, "lockstep": lockstep.main, "python": run_script}
    for language, text in docs.blocks(page):
        if docs.write_if_file(text) or language == "text":
            continue
        if language == "python":
            exec(text, {})
            continue
        assert language == "bash"
        for line in text.splitlines():
            if docs.runner_of(line, page) == "ci":
                stages = re.findall(r"(?m)^(?:stage|beside) (.*)", (ROOT / ".ci" / "run").read_text())
                assert line.partition("#")[0].strip() in stages
            elif docs.runner_of(line, page) == "in process":
                program, *words = docs.shortened(line)
                with pytest.raises(SystemExit, match="0") if "--help" in words else nullcontext():
                    assert programs[program]([*words, *stand_ins(words)]) == 0, line


def run_script(words):
    with mock.patch.object(sys, "argv", words):
        runpy.run_path(words[0], run_name="__main__")
    return 0


@pytest.mark.parametrize("script", sorted((ROOT / "tools" / "sweeps").glob("*.py")), ids=lambda path: path.name)
def test_every_example_sweep_passes_its_dry_run(script, capsys):
    run_script([str(script), "--dry-run"])
    assert re.search(rf"Would start (\d+) of \1 trials, in .*/sweeps/{script.stem}\n", capsys.readouterr().out)


def test_the_example_project_learns_as_written():
    for _, text in docs.blocks(ROOT / "docs" / "projects.md"):
        docs.write_if_file(text)
    assert framework.train("shapes/configs/base.yaml")["test"]["accuracy"] > 0.4  # Chance is 1 in 13.


def test_the_converted_script_ends_with_the_scripts_weights():
    for _, text in docs.blocks(ROOT / "docs" / "from-pytorch.md"):
        docs.write_if_file(text.replace("shuffle=True", "shuffle=False"))
    script = runpy.run_path("mine/script.py", run_name="__main__")
    torch.manual_seed(0)
    save_file(script["Net"](16).state_dict(), "first.safetensors")
    alike = ["training.sampling=sequential", "checkpoint.init_from=first.safetensors", "optimizer.fused=false"]
    trained = framework.train("mine/configs/digits.yaml", alike)
    assert runs.gap(trained.save_dir, dict(torch.load("model.pt"))) < 1e-5
    assert trained["val"]["accuracy"] > 0.88


@pytest.mark.parametrize("choice", SHIPPED_OPTIONS)
def test_every_shipped_option_trains(choice, stand_ins):
    group, _, option = choice.partition("=")
    writes = [
        "dataset=chat",
        "model=causal_lm",
        "objective=language_model",
        "dataset.train=chats.jsonl",
        "model.name=any",
    ]
    writes_after = ["dataset.train=SHAKESPEARE/input.txt"] if option == "text" else []
    sounds = ["dataset=audio_folder", "dataset.root=sounds", "model=audio_only", "training.batch_size=4"]
    watcher = {"model": option, "model/image_encoder": "mmbt"}.get(group, "video_fusion")
    table = ["dataset=table", "dataset.train=houses.csv", "dataset.target=town", "model=tabular"]
    prices = [*table, "dataset.target=price", "objective=regression"]
    needs = {
        **dict.fromkeys(("dataset=table", "model=tabular"), table),
        **dict.fromkeys(("metrics=pearson", "metrics=spearman"), prices),
        **({choice: sounds} if "audio" in choice else {}),
        **({choice: ["dataset=videos", "dataset.train=clips.csv", f"model={watcher}"]} if "video" in choice else {}),
        "dataset=shards": ["dataset.train=shards/train-*", "dataset.val=shards/val-*"],
        "dataset=text": writes,
        "dataset=preferences": ["task=dpo", "dataset.train=pairs.jsonl"],
        "dataset=prompts": ["task=grpo", "dataset.train=prompts.jsonl", "rewards=length"],
        "model=torchvision": ["dataset=image_folder", "dataset.root=photos"],
        "model=dual_encoder": [*shop("shop"), "objective=contrastive", "training.micro_batch_size=null"],
        "model=transformers": [*shop("shop"), "model.name=null"],
        "dataset=image_folder": ["dataset.root=photos"],
        "dataset=annotations": shop("shop")[1:],
        "dataset=vqa2": ["dataset.root=VQA", "objective=vqa"],
        "dataset=coco_captions": ["dataset.root=COCO", "dataset.mismatch=0.5"],
        "dataset=hugging_face": ["dataset.name=photos"],
        "dataset=mixture": ["dataset.datasets.one._target_=framework.data.Digits"],
        "dataset=splits": [
            "dataset.train={_target_:torchvision.datasets.FakeData,size:20,image_size:[1,8,8]}",
            "dataset.train.transform._target_=torchvision.transforms.ToTensor",
            "dataset.val_fraction=0.2",
            "dataset.keys=[image,targets]",
            "model.image_shape=[1,8,8]",
            "model.num_classes=10",
        ],
        "model=gan": ["update_rule=adversarial", "update_rule.latent_size=32"],
        **dict.fromkeys(("dataset=chat", "model=causal_lm"), writes),
        **{f"metrics={name}": writes for name in ("bleu", "rouge", "cider", "exact_match", "answer_accuracy")},
        **{f"model={name}": [*writes, choice, "model.name=any"] for name in ("seq2seq", "image_to_text")},
        "scheduler=multi_step": ["scheduler.milestones=[1]"],
    }
    usual = [*shop("shop"), "model=concat"] if group.startswith("model") and option not in ("mlp", "convnet") else []
    chosen = needs.get(choice, usual)
    words = ["config=digits", *chosen, *[choice] * (choice not in chosen), *writes_after, "training.max_updates=2"]
    measured = framework.train("digits", [*words[1:], *stand_ins(words)])
    assert 0 < (-measured["val"]["reward"] if choice == "dataset=prompts" else measured["val"]["loss"]) < 100


def test_the_tutorial_learns_and_shows_its_pictures(stand_ins, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    page = ROOT / "docs" / "tutorial.md"
    (experiment,) = [text for _, text in docs.blocks(page) if docs.write_if_file(text)]
    assert len(experiment.splitlines()) <= 15
    training, asking = (shlex.split(line)[1:] for line in docs.commands(page)[:2])
    assert (train.main(training), lockstep.main(asking)) == (0, 0)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["label"] == "small red"
    events = EventAccumulator("runs/shop/tensorboard").Reload()
    assert set(events.Tags()["images"]) == {
        f"{kind}/{split}" for kind in ("confusion", "samples") for split in ("val", "test")
    }
    samples, confusion = (
        np.asarray(Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string)), int)
        for tag in ("samples/test", "confusion/test")
    )
    red, _, blue = samples.transpose(2, 0, 1)
    assert min((red - blue > 120).mean(), (blue - red > 120).mean()) > 0.1  # The photographs.
    assert (confusion == (9, 105, 218)).all(2).sum() > 3 * 30 * 30  # Cells that hold all of their row.


@pytest.mark.slow
def test_the_shipping_tutorial_goes_from_photographs_to_a_served_model(stand_ins, start):
    page, port = ROOT / "docs" / "tutorial-ship.md", str(free_port())
    assert any(docs.write_if_file(text) for _, text in docs.blocks(page))
    search, *reports, serve, ask, export, example = (
        shlex.split(line.replace("8000", port)) for line in docs.commands(page)
    )
    tiny = ["model.image_encoder.name=test_resnet", "model.image_encoder.pretrained=false", "training.batch_size=4"]
    assert lockstep.main([*search[1:], *tiny, "dataset.image_processor.size=32", "--draws=2"]) == 0
    assert [lockstep.main(words[1:]) for words in (*reports, export)] == [0, 0, 0]
    assert "Curves of the best" in Path("sweeps/photos/report.html").read_text()
    assert Path("sweeps/photos/best/report.html").read_text().count('<img src="data:image/jpeg') == 6
    server = start(BIN / serve[0], *serve[1:])
    wait_until(lambda: "Serving" in server.output, explain=lambda: server.output)
    # Where the example has to resize, Pillow's pixels differ from torchvision's by a grey level.
    for size, tolerance in (((32, 32), 1e-4), ((40, 36), 2e-2)):
        Image.open(min(Path("photos/red").iterdir())).convert("RGB").resize(size).save("new.jpg")
        served = json.loads(start(*ask, "--silent").expect(0))
        exported = json.loads(start(sys.executable, *example[1:]).expect(0))
        assert served["label"] == exported["label"] == "red"
        assert served["scores"] == pytest.approx(exported["scores"], abs=tolerance)


@pytest.mark.slow
def test_the_chat_tutorial_goes_through_preferences_to_a_served_model(stand_ins, start):
    page, port = ROOT / "docs" / "tutorial-chat.md", str(free_port())
    assert any(docs.write_if_file(text.replace("8000", port)) for _, text in docs.blocks(page))
    *steps, serve, ask, export = (docs.shortened(line.replace("8000", port)) for line in docs.commands(page))
    for program, *words in (*steps, export):
        larger = ["model.quantize=nf4"] if words[0].startswith("task=") else []  # As its last section suggests.
        assert {"train": train.main, "lockstep": lockstep.main}[program]([*words, *stand_ins(words), *larger]) == 0
    server = start(BIN / serve[0], *serve[1:])
    wait_until(lambda: "Serving" in server.output, explain=lambda: server.output)
    expected = framework.load_model("runs/dpo").predict(text="When do you open?")["text"]
    assert start(sys.executable, *ask[1:]).expect(0) == expected + "\n"


def test_every_shipped_experiment_starts_with_its_command():
    for name, path in projects.group_options("", projects.search_path([])).items():
        assert path.read_text().startswith(f"# train config={name}")


def test_the_troubleshooting_page_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "framework").rglob("*.py"))
    rows = [
        line.split("|")[1]
        for line in (ROOT / "docs" / "troubleshooting.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    assert [words for row in rows for words in re.findall("`(.*?)`", row) if words not in source] == []


@pytest.mark.parametrize("page", docs.PAGES, ids=docs.name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = (page.parent / path).resolve() if path else page
        headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", target.read_text()), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (path, anchor)
        # The site has only what is in docs/.
        assert target.is_relative_to(ROOT / "docs") or not page.is_relative_to(ROOT / "docs"), path


def links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def test_the_readme_links_every_page():
    linked = {ROOT / path for path, _ in links(ROOT / "README.md")} | set(ROOT.glob("docs/reference/*.md"))
    assert [docs.name_of(page) for page in (ROOT / "docs").rglob("*.md") if page not in linked] == []


@pytest.mark.parametrize("option", sorted((ROOT / "configs" / "task").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_task_has_a_page_that_starts_with_its_line(option):
    page = ROOT / "docs" / "tasks" / f"{option.stem}.md"
    assert docs.commands(page)[0].startswith(re.search(r"^# (train .*)", option.read_text(), re.MULTILINE)[1])
    headings = re.findall(r"^## (.*)", page.read_text(), re.MULTILINE)
    assert headings[:3] == ["The rows that it reads", "What it reports", "Main keys"]
    settings = compose(None, shlex.split(docs.commands(page)[0])[1:]).settings
    assert f"| `training.max_epochs` | {settings.training.max_epochs} |" in page.read_text()
    assert "name" not in settings.model or f"| `model.name` | `{settings.model['name']}` |" in page.read_text()
