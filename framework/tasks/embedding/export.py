"""An embedding model as a folder that sentence-transformers loads, or as a graph."""

from pathlib import Path
from typing import Any

import torch

from framework.inference.export.examples import example_samples
from framework.inference.export.graph import FILES, save_graph
from framework.inference.export.hugging_face import TOLERANCE, HubExport, compare_tensors, refuse
from framework.inference.export.scripts import write_example
from framework.inference.model import TrainedModel
from framework.tasks.common.companions import processor_settings
from framework.tasks.common.hub_processors import save_processors
from framework.tasks.embedding.checkpoints import head_arguments, load_layers, save_modules
from framework.tasks.embedding.head import Head, Layer
from framework.tasks.embedding.model import TextEmbedder
from framework.utils.files import write_json
from framework.utils.imports import optional


def export_embedder(model: TrainedModel, format: str, folder: Path) -> str:
    if format in FILES:
        for part in model.module.modules():
            if isinstance(part, TextEmbedder):
                part.packed = False
        saved = save_graph(model, format, folder, dict.fromkeys(("input_ids", "text_mask"), "tokens"))
        text = processor_settings(model.processors["text"], folder) | model.task.own.export_arguments()
        write_json(folder / "preprocessing.json", saved.description | {"text": text})
        return saved.note
    _SentenceExport(model, format, TextEmbedder).save(folder)
    write_example("tasks/embedding/example.py.template", {"is_adapter": format == "peft"}, folder)
    return "Read back from its files, it embeds as predict does. Its example.py loads it in sentence-transformers."


def _save_tokenizer(model: TrainedModel, folder: Path) -> None:
    """sentence-transformers measures a prompt by the tokenizer's list of special tokens."""
    save_processors(model.processors, True, folder)
    tokenizer = optional("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    special = tokenizer.convert_ids_to_tokens(model.task.own.special_ids)
    tokenizer.add_special_tokens({"extra_special_tokens": special})
    tokenizer.save_pretrained(folder)


class _SentenceExport(HubExport):
    """sentence-transformers is no dependency, so the check reads the files as Lockstep reads any of its models."""

    peft_task_type = "FEATURE_EXTRACTION"

    def save_processors(self, folder: Path) -> None:
        task, holder = self.model.task.own, self.holder
        _save_tokenizer(self.model, folder)
        transformer = {"max_seq_length": task.processor.max_length, "do_lower_case": False}
        transformer |= {"model_args": {"add_pooling_layer": False}} if holder.drops_pooler else {}
        settings = {"prompts": task.prompts, "default_prompt_name": task.default_prompt}
        settings |= {"truncate_dim": holder.truncate_dim} if holder.truncate_dim else {}
        save_modules(holder.head, transformer, settings, folder)

    def describe(self, network: Any) -> None:
        """The other files say what the network's outputs stand for."""

    def take_answers(self) -> dict[str, Any]:
        # The longer text is cut, as a user's may be.
        self._batches = [self.model.batch(example_samples(self.model.task, 1, size)) for size in (3, 600)]
        self._embeddings = [self.holder(batch)["embedding"] for batch in self._batches]
        return {"task": None, "generates": False, "inputs": []}

    def compare(self, loaded: Any, folder: Path) -> None:
        arguments = head_arguments(str(folder), has_own_layers=False) or {}
        layers = list(map(Layer.model_validate, arguments["layers"]))
        head = Head(self.holder.head.token_size, arguments["pooling"], arguments["include_prompt"], layers)
        load_layers(head, str(folder))
        self.holder.network, self.holder.head = loaded, head
        tokenizer = optional("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        for batch, embedding in zip(self._batches, self._embeddings, strict=True):
            ids = torch.tensor(tokenizer(text := batch["texts"][0][0], truncation=True).input_ids)
            if not ids.equal(batch["input_ids"][batch["text_mask"]]):
                refuse(f"its tokenizer gives other tokens for {text!r:.80}")
            compare_tensors("embeddings", embedding, self.holder(batch)["embedding"], TOLERANCE)
