"""A tagger for transformers' pipeline, or as a graph."""

import runpy
from pathlib import Path
from typing import Any

import torch

from framework.inference.export.graph import FILES, save_graph
from framework.inference.export.hugging_face import TOLERANCE, HubExport, compare_tensors, refuse
from framework.inference.model import TrainedModel
from framework.models.transformers_model import TransformersModel
from framework.tasks.common.hub_processors import save_processors
from framework.tasks.common.unspaced import UNSPACED
from framework.tasks.token_classification.scheme import Scheme, bio_tags
from framework.utils.files import write_json

_TEXT = "Anna Müller of Acme's board flew from New York to 北京 (on Monday), and met the WHO."


def export_tagger(model: TrainedModel, format: str, division: str, folder: Path) -> str:
    """`division` says what divides the words of a text, as `words_of` takes it."""
    if format not in FILES:
        return _TaggerExport(model, format, division).save(folder)
    graph = save_graph(model, format, folder, dict.fromkeys(("input_ids", "text_mask"), "tokens"), only="scores")
    write_json(folder / "classes.json", model.info["classes"])
    save_processors(model.processors, True, folder)
    return graph.note


class _TaggerExport(HubExport):
    peft_task_type = "TOKEN_CLS"
    template = "tasks/token_classification/example.py.template"

    def __init__(self, model: TrainedModel, format: str, division: str) -> None:
        super().__init__(model, format, TransformersModel)
        self._division, self._scheme = division, Scheme(model.info["classes"])
        # The pipeline knows only these.
        self._is_bio = {*model.info["classes"]} <= {*bio_tags(self._scheme.labels.values())}

    def save_processors(self, folder: Path) -> None:
        save_processors(self.model.processors, True, folder)
        if not self._is_bio:
            write_json(folder / "tags.json", self._scheme.parts)

    def describe(self, network: Any) -> None:
        network.config.id2label = dict(enumerate(self.model.info["classes"]))
        network.config.label2id = {tag: number for number, tag in network.config.id2label.items()}

    def take_answers(self) -> dict[str, Any]:
        processor, self._text = self.model.processors["text"], _TEXT
        while len(processor(self._text)["windows"]) > 1:  # The pipeline joins windows in its own way.
            self._text = self._text[:-1]
        self._batch = self.model.batch([{"text": self._text}])
        self._scores = self.model.run(self._batch)["scores"][self._batch["text_mask"]]
        self._entities = self.model.predict(text=self._text)["entities"]
        values = {"division": self._division, "is_bio": self._is_bio, "unspaced": ascii(UNSPACED.pattern)[1:-1]}
        stride = min(processor.overlap, (processor.max_length - 2) // 2)
        return values | {"task": "token-classification", "generates": False, "inputs": ["text"], "stride": stride}

    def compare(self, loaded: Any, folder: Path) -> None:
        inputs = loaded.tokenizer(self._text, return_tensors="pt")
        if inputs.input_ids[0].tolist() != self._batch["input_ids"][self._batch["text_mask"]].tolist():
            refuse(f"its tokenizer gives other tokens for {self._text!r}")
        compare_tensors("scores", self._scores, loaded.model(**inputs).logits[0], TOLERANCE)
        theirs = runpy.run_path(str(folder / "example.py"))["find_entities"](loaded, self._text)
        spans = [[(own["start"], own["end"], own["label"]) for own in found] for found in (self._entities, theirs)]
        if spans[0] != spans[1]:
            refuse(f"in {self._text!r}, it finds {spans[1]}, and not {spans[0]}")
        ours, piped = (torch.tensor([0.0, *(own["score"] for own in found)]) for found in (self._entities, theirs))
        compare_tensors("entities' scores", ours, piped, TOLERANCE)
