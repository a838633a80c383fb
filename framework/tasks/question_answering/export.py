"""A model that answers questions, in the format of transformers or peft, or as a graph."""

import copy
import inspect
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.inference.export.examples import example_samples
from framework.inference.export.graph import FILES, save_graph
from framework.inference.export.hugging_face import TOLERANCE, HubExport, refuse
from framework.inference.model import TrainedModel
from framework.models.transformers_model import TransformersModel
from framework.tasks.common.hub_processors import save_processors
from framework.tasks.common.unspaced import UNSPACED
from framework.tasks.question_answering import spans
from framework.utils.files import write_json


def export_reader(model: TrainedModel, settings: Mapping[str, Any], format: str, folder: Path) -> str:
    write_json(folder / "answering.json", settings)
    if format not in FILES:
        return _ReaderExport(model, format, settings).save(folder)
    _save_tokenizer(model, folder)
    return save_graph(model, format, folder).note


def _save_tokenizer(model: TrainedModel, folder: Path) -> None:
    processor = copy.copy(model.processors["text"])
    processor.pairs = True  # A model such as BERT is told which tokens are the question's.
    save_processors({"text": processor}, True, folder)


class _ReaderExport(HubExport):
    peft_task_type = "QUESTION_ANS"
    template = "tasks/question_answering/example.py.template"

    def __init__(self, model: TrainedModel, format: str, settings: Mapping[str, Any]) -> None:
        super().__init__(model, format, TransformersModel)
        # The second passage needs several windows, and the third question is cut.
        short, long = (example_samples(model.task, 1, size)[0] for size in (9, 2 * settings["max_length"]))
        self._samples = [short, {**long, "question": short["question"]}, {**short, "question": long["question"]}]

    def save_processors(self, folder: Path) -> None:
        _save_tokenizer(self.model, folder)

    def describe(self, network: Any) -> None:
        """Its scores stand for no classes."""

    def take_answers(self) -> dict[str, Any]:
        self._answers = [self.model.predict(**sample) for sample in self._samples]
        source = inspect.getsource(spans).partition("import UNSPACED\n\n")[2]
        values = {"spans": source, "unspaced": ascii(UNSPACED.pattern)[1:-1]}
        return values | {"task": None, "generates": False, "inputs": list(self.model.task.inputs)}

    def compare(self, loaded: Any, folder: Path) -> None:
        answer = runpy.run_path(str(folder / "example.py"))["answer"]
        for sample, ours in zip(self._samples, self._answers, strict=True):
            theirs = answer(loaded, **sample)
            if theirs["answer"] != ours["answer"] or not abs(theirs["score"] - ours["score"]) <= TOLERANCE:
                refuse(f"on a generated passage it gives {theirs}, and not {ours}")
