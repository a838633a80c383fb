"""Reading what a run of the lab project wrote."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import framework
from framework.utils import recorder
from framework.utils.recorder import recorder_for
from tests.support.processes import ROOT
from tests.support.tape import TapeRecorder

LAB = ROOT / "tests" / "projects" / "lab"
NOISY = str(LAB / "configs" / "noisy.yaml")
FULL_PRECISION = ["training.precision=fp32", "training.tf32=false"]  # For a GPU that is compared with something else.


def train(folder, *overrides, fault="", config=NOISY):
    """Run the lab's experiment in this process. On a CPU, a run that asks for CUDA graphs gets the tape."""
    tape = TapeRecorder() if any(word.startswith("training.cuda_graph=") for word in overrides) else None
    with (
        mock.patch.dict(os.environ, LAB_FAULT=fault, LAB_EVENTS=str(events_folder(folder))),
        mock.patch.object(recorder, "recorder_for", lambda device: recorder_for(device) or tape),
    ):
        return framework.train(config, [f"env.save_dir={folder}", *overrides])


def interrupt(folder, update, *overrides):
    with suppress(framework.Interrupted):
        train(folder, *overrides, fault=f"TERM:*:train:{update}")
    assert (status(folder)["state"], status(folder)["update"]) == ("interrupted", update)


def events_folder(folder):
    path = Path(f"{folder}.events")
    path.mkdir(parents=True, exist_ok=True)
    return path


def events(folder, kind=None):
    lines = [line for file in events_folder(folder).iterdir() for line in file.read_text().split("\n")[:-1]]
    return sorted((row for row in map(json.loads, lines) if kind in (None, row["event"])), key=lambda row: row["time"])


def samples_by_update(folder):
    """Update -> (the ids over all ranks, the learning rate)."""
    seen = {}
    for event in events(folder, "update"):
        seen[event["update"]] = (sorted(seen.get(event["update"], [[]])[0] + event["ids"]), event["lr"])
    return seen


def status(folder):
    return json.loads((Path(folder) / "status.json").read_text())


def result(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def log_of(folder):
    return (Path(folder) / "logs" / "rank0.log").read_text()


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def history(folder):
    return json_lines(Path(folder) / "metrics.jsonl")


def assert_same_history(folder, reference, tolerance=1e-5):
    ours, theirs = history(folder), history(reference)
    assert [(row["update"], row["split"], *row) for row in ours] == [
        (row["update"], row["split"], *row) for row in theirs
    ]
    for row, expected in zip(ours, theirs, strict=True):
        numbers = [name for name in row if isinstance(row[name], float)]
        assert all(math.isclose(row[name], expected[name], rel_tol=tolerance, abs_tol=1e-6) for name in numbers), (
            row,
            expected,
        )


def assert_same_bits(folder, reference):
    """The saved model, each logged value and the final metrics."""
    ours, theirs = (Path(run) / "model" / "model.safetensors" for run in (folder, reference))
    assert ours.read_bytes() == theirs.read_bytes(), f"the weights are {gap(folder, reference)} apart"
    assert history(folder) == history(reference), (history(folder), history(reference))
    assert result(folder) == result(reference), (result(folder), result(reference))


def checkpoints(folder):
    return sorted(path.name for path in (Path(folder) / "checkpoints").iterdir())


def weights(folder):
    return load_file(Path(folder) / "model" / "model.safetensors")


def gap(first, second):
    """The largest difference between two sets of weights, each a run folder or a state dict."""
    first, second = (item if isinstance(item, dict) else weights(item) for item in (first, second))
    assert first.keys() == second.keys()
    filled = [name for name in first if first[name].numel()]
    return float(torch.stack([(first[name].double() - second[name].double()).abs().max() for name in filled]).max())
