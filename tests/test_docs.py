"""The docs' commands and files work as written, and the docs name what exists."""

import importlib
import inspect
import re
import runpy
import sys
from contextlib import nullcontext
from unittest import mock

import pytest

import framework
from framework.cli import lockstep, train
from framework.config import projects
from framework.public import PUBLIC
from tests.support import docs
from tests.support.generated import fashion_files, write_photos
from tests.support.processes import ROOT

SHIPPED_OPTIONS = [
    f"{group}={option}"
    for group in ("dataset", "model", "optimizer", "scheduler")
    for option in projects.group_options(group, projects.search_path([]))
]
SMALL_PHOTOS = ["dataset.root=photos", "dataset.image_size=32"]


@pytest.fixture
def stand_ins(tmp_path, server):
    """For a command's words, the overrides that put generated data in place of the real."""
    write_photos(tmp_path / "photos")
    checksums = ",".join(f"{name}:'{server.offer(name, content)[1]}'" for name, content in fashion_files().items())
    fashion = [f"dataset.url={server.url}", f"dataset.checksums={{{checksums}}}", "env.data_dir=downloads"]

    def overrides(words):
        text = " ".join(words)
        return fashion if "=fashion_mnist" in text else SMALL_PHOTOS if "=image_folder" in text else []

    return overrides


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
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
                assert line.partition("#")[0].strip() in (ROOT / ".ci" / "run").read_text().splitlines()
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


@pytest.mark.parametrize("choice", SHIPPED_OPTIONS)
def test_every_shipped_option_trains(choice, stand_ins):
    needs = {"model=torchvision": ["dataset=image_folder"], "scheduler=multi_step": ["scheduler.milestones=[1]"]}
    words = [choice, *needs.get(choice, [])]
    measured = framework.train("digits", [*words, *stand_ins(words), "training.max_updates=2"])
    assert 0 < measured["test"]["loss"] < 100


def test_every_shipped_experiment_starts_with_its_command():
    for name, path in projects.group_options("", projects.search_path([])).items():
        assert path.read_text().startswith(f"# train config={name}")


def test_the_reference_lists_exactly_the_public_names_and_their_arguments():
    text = (ROOT / "docs" / "reference.md").read_text()
    public = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module in PUBLIC
        for name in PUBLIC[module]
    }
    assert set(re.findall(r"`(framework\.[\w.]+)`", text)) == public.keys()
    filled = {
        "data_dir",
        "num_classes",
        "image_shape",
        "optimizer",
        "total_updates",
        "save_dir",
        "first_update",
        "world_size",
    }
    for path, component in public.items():
        row = next(line for line in text.splitlines() if f"`{path}`" in line)
        if path.count(".") == 2:
            assert all(f"`{name}`" in row for name in inspect.signature(component).parameters.keys() - filled), path


def test_the_troubleshooting_page_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "framework").rglob("*.py"))
    rows = [
        line.split("|")[1]
        for line in (ROOT / "docs" / "troubleshooting.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    assert [words for row in rows for words in re.findall("`(.*?)`", row) if words not in source] == []


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
