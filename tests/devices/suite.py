"""Every shipped part on the second device, in a process of its own: python -m tests.devices.suite [NAME ...]"""

import json
import sys
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import framework
from framework.distributed.backends.horovod import Horovod
from framework.utils import devices
from tests.devices import second_device
from tests.support import (
    image_pairs,
    masked_words,
    masks,
    preferences,
    rewards,
    runs,
    shapes,
    speech,
    tables,
    tagged,
    text_pairs,
    writers,
)
from tests.support.multimodal import CONV, TINY, WORDS, shop, write_coco, write_csv, write_shop, write_vqa
from tests.support.questions import articles, save_reader, write_squad
from tests.support.videos import write_directions

SHOP, SMALL = shop("shop"), "dataset.image_processor.size=16"
OWN = "tests.devices.suite"


def jobs():
    digits = ["config=digits", "model=mlp", "model.dropout=0"]
    timm = ["model=image_only", "model.image_encoder.name=resnet10t", "model.image_encoder.pretrained=false"]
    tasks = "{a:{_target_:lab.parts.Points},b:{_target_:lab.parts.Points,size:9}}"
    small = "dataset.image_processor={_target_:framework.data.ImageProcessor,size:16}"
    return {
        **{name: [*SHOP, *words] for name, words in TINY.items()},
        **{name: [f"config={name}"] for name in ("digits", "digits_gan", "digits_distillation")},
        "precomputed": [*SHOP, *TINY["concat"], "model.image_encoder.frozen=true", "training.precompute_frozen=true"],
        "sorted": [*SHOP, *TINY["text_only"], "dataset.text_processor.buckets=null", "training.sort_by_length=true"],
        "timm": [*SHOP, *timm],
        "torchvision": [*SHOP, "model=torchvision", "model.name=shufflenet_v2_x0_5", "dataset.image_processor.size=40"],
        "bert classifier": [
            *SHOP,
            *TINY["transformers"][:2],
            TINY["transformers"][3].replace("visual_bert,visual_embedding_dim:6", "bert"),
        ],
        "two images": ["task=image_pair_classification", "dataset.train=image_pairs.csv", SMALL, *CONV],
        "masked words": ["task=masked_language_model", "dataset.train=texts.txt", "model.name=models/masked"],
        "pretraining": [*SHOP, *TINY["mmbt"], "objective=pretraining"],
        "contrastive": [
            "dataset=coco_captions",
            "dataset.root=coco",
            SMALL,
            "model=dual_encoder",
            "objective=contrastive",
            *CONV,
            *WORDS,
        ],
        "accumulated": [
            *(
                "dataset=coco_captions",
                "dataset.root=coco",
                SMALL,
                "model=dual_encoder",
                "objective=siglip",
                *CONV,
                *WORDS,
            ),
            "training.micro_batch_size=3",
        ],
        "table": [*tables.REGRESSION, "dataset.train=houses.csv", "dataset.target=[price,area]", "optimizer.lr=0.001"],
        "sound": [
            "dataset=audio_folder",
            "dataset.root=sounds",
            "model=audio_only",
            "model.audio_encoder.channels=[8,8]",
        ],
        "whisper": speech.words("models/whisper", "dataset.train=transcripts.csv", "generation.num_beams=1"),
        "ctc": speech.words("models/ctc", "dataset.train=transcripts.csv", "model.config.hidden_dropout=0"),
        "video": [
            "dataset=videos",
            "dataset.train=clips",
            "dataset.video_processor={frames:2,size:32}",
            "model=video",
            "model.name=test_resnet",
            "model.pretrained=false",
        ],
        "segmentation": [
            "task=segmentation",
            "dataset.train=cells",
            "model.name=test_resnet",
            "model.pretrained=false",
        ],
        "tagging": [
            "task=token_classification",
            "dataset.train=train.conll",
            "model.name=models/tagger",
            "dataset.text_processor.max_length=16",
        ],
        "embedding": ["task=embedding", "dataset.train=text_pairs.csv", "model.name=models/embedder"],
        "scored pairs": ["task=embedding", "dataset.train=CXC/val.csv", "model.name=models/embedder"],
        "answers": ["task=question_answering", "dataset.train=questions.json", "model.name=models/reader"],
        "detection": ["task=detection", "dataset.train=objects.json", "model.name=models/detector"],
        "recipes": [
            *digits,
            "batch_transforms=[mixup,cutmix]",
            "parameter_groups={layer_decay:0.5,frozen_until:{features:1}}",
        ],
        "vqa": ["dataset=vqa2", "dataset.root=vqa", SMALL, *TINY["butd"][:3], *CONV, *WORDS, "objective=vqa"],
        "multi label": [
            *SHOP,
            "dataset.columns.label=null",
            "dataset.columns.labels=category",
            *TINY["concat"],
            "objective=multi_label",
        ],
        "mixture": [f"config={runs.NOISY}", "dataset=mixture", f"dataset.datasets={tasks}", "callbacks.witness=null"],
        "metrics and weights": [
            *SHOP,
            *TINY["concat"],
            "metrics=[f1,roc_auc]",
            "losses.cross_entropy.class_weights=balanced",
        ],
        "causal_lm": [*writers.on("models/llama", "turns.jsonl"), "model.lora=true", "metrics=[bleu,rouge,cider]"],
        "dpo": [*preferences.on("models/llama", "preferences.jsonl"), "callbacks.reference_cache=null"],
        "grpo": [
            *rewards.on("models/llama"),
            *(
                "rewards=[length,exact_match]",
                "losses.grpo={beta:0.1,num_iterations:2}",
                "generation.num_completions=2",
            ),
        ],
        "cached dpo": [*preferences.on("models/llama", "preferences.jsonl"), "model.lora=null"],
        "fixed shapes": [*writers.on("models/llama", "turns.jsonl"), "training.fixed_shapes=true"],
        "padded": [*writers.on("models/gpt2", "pairs.jsonl"), "dataset.packing=false", "generation.do_sample=true"],
        "seq2seq": [*writers.on("models/t5", "pairs.jsonl", "seq2seq"), "metrics=[exact_match,answer_accuracy]"],
        "image_to_text": [
            *writers.on("models/llama", "pictures.jsonl", "image_to_text"),
            *CONV,
            "model.image_tokens=4",
            small,
        ],
        "torch loss": [f"config={runs.LAB}/configs/plain.yaml"],
        "average": [*digits, "callbacks.it._target_=framework.training.EMA", "training.clip_norm=1"],
        "profiler": [*digits, "callbacks.it={_target_:framework.training.Profiler,skip:1,updates:1}"],
        "bf16": [*SHOP, *TINY["cnn_lstm"], "training.precision=bf16", f"callbacks.it._target_={OWN}.WatchesLSTM"],
        "recurrent dropout": ["config=digits", f"model={{_target_:{OWN}.Stacked}}"],
        "callback state": [*digits, f"callbacks.it._target_={OWN}.Summing"],
        "count on the host": [*digits, f"losses.cross_entropy._target_={OWN}.CountsOnHost"],
    }


def _unsorted_floats(mappings):
    values = [value for mapping in mappings for value in mapping.values() if torch.is_tensor(value)]
    torch.stack([value.reshape(()).double() for value in values])


# Each was once in the product. With it back, the named job must fail.
PLANTED = {
    "text_only": ("framework.models.pretrained.transformers_zoo.attention_mask", lambda network, mask: mask),
    "callback state": ("framework.training.state.put_on", lambda device, state, kept: state),
    "count on the host": ("framework.step.loss_log.to_floats", _unsorted_floats),
}


class Watch:
    """Updates 3 and 4 are ordinary: nothing is checked, logged, saved or evaluated between them."""

    may_stop, waits, stop_at = False, None, None

    def after_update(self, run):
        assert {parameter.device.type for parameter in run.model.parameters()} == {run.device.type}
        if run.update == 1 and "image" in run.batches[0]:
            assert run.batches[0]["image"].is_cpu, "a callback gets its images on the host"
        if run.update == 2:
            second_device.WAITS.clear()
        elif run.update == 4:
            Watch.waits = sorted(set(second_device.WAITS))
        if run.update == Watch.stop_at:
            run.coordinator.request_pause(15)


class Summing:
    may_stop, total = False, None

    def __init__(self):
        self.on_host = torch.zeros(2)

    def after_update(self, run):
        bias = run.model.classifier.bias.detach()
        self.total, self.on_host = (
            bias.clone() if self.total is None else self.total + bias,
            self.on_host + torch.ones(2),
        )

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class CountsOnHost(framework.losses.CrossEntropy):
    def count(self, batch):
        return torch.tensor(len(batch["targets"]))


class WatchesLSTM:
    may_stop = False

    def on_start(self, run):
        inner = torch.lstm

        def lstm(*arguments):
            assert run.device.type == "cpu" or not torch.is_autocast_enabled(run.device.type), (
                "cuDNN would compute in fp16"
            )
            return inner(*arguments)

        self._patch = mock.patch.object(torch._VF, "lstm", lstm, create=True)
        self._patch.start()

    def close(self):
        self._patch.stop()


class Stacked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = torch.nn.GRU(8, 8, 2, dropout=0.5, batch_first=True), torch.nn.Linear(8, 10)

    def forward(self, batch):
        inner = torch.gru

        def gru(input, state, weights, has_biases, layers, dropout, *rest):
            assert not (dropout and not input.is_cpu), "cuDNN would make its generator anew, and wait"
            return inner(input, state, weights, has_biases, layers, dropout, *rest)

        with mock.patch.object(torch._VF, "gru", gru, create=True):
            return self.head(self.gru(batch["image"][:, 0])[0][:, -1])


def train(folder, words, device, stop_at=None):
    config = next((word.removeprefix("config=") for word in words if word.startswith("config=")), None)
    short = [
        "training.max_updates=5",
        "training.batch_size=6",
        "training.micro_batch_size=null",
        "training.log_interval=4",
        "training.evaluation_interval=4",
    ]
    own = [f"callbacks.watch._target_={OWN}.Watch", f"env.save_dir={folder}", f"training.device={device}"]
    Watch.stop_at = stop_at
    with suppress(framework.Interrupted):
        rest = [word for word in words if not word.startswith("config=")]
        return framework.train(config, [*rest, *short, *own, f"env.user_dir={runs.LAB}"])


def check(name, words):
    """Train, stop, go on, evaluate, export and predict. Return what is to be compared."""
    whole = train(f"{name}-whole", words, "auto")
    waits = Watch.waits
    train(name, words, "auto", stop_at=4)
    train(name, words, "auto")
    second_device.WAITS.clear()
    framework.train(f"{name}/config.yaml", ["run_type=predict", "prediction.split=val"])
    if words[: len(SHOP)] == SHOP:
        sample = {"image": "shop/photos/0.png", "features": "shop/features/0.npz", "text": "a small one"}
        model = framework.load_model(name, device="second")
        model.predict(**{key: value for key, value in sample.items() if key in model.processors})
    on_cpu = train(f"{name}-cpu", [f"config={name}-whole/config.yaml"], "cpu")  # With what `auto` became there.
    losses = [result["val"]["reward" if name == "grpo" else "loss"] for result in (whole, on_cpu)]
    return {"waits": waits, "resumed": runs.gap(name, f"{name}-whole"), "losses": losses}


def evaluation_waits():
    """For each of the six batches of digits' val split."""
    train("scored", ["config=digits", "metrics=f1"], "auto")
    second_device.WAITS.clear()
    framework.train("scored/config.yaml", ["run_type=val", "training.batch_size=30"])
    return {"waits": [wait for wait in second_device.WAITS if "evaluat" in wait or "synchronize" in wait]}


def horovod_without_cuda():
    def double(tensor, *_, **__):
        assert tensor.is_cpu, "Horovod has not been built with GPU support"
        tensor.mul_(2)

    backend, tensor = Horovod(), torch.ones(3, device="second")
    backend._hvd = SimpleNamespace(
        allreduce_async_=double, broadcast_async_=double, Sum=0, poll=lambda _: 1, synchronize=id
    )
    backend.all_reduce(tensor)
    backend.broadcast(tensor, 0)
    return {"values": tensor.tolist()}


def attempt(function, *arguments, patch=None):
    with ExitStack() as stack:
        if patch:
            stack.enter_context(mock.patch(*patch))
        try:
            return function(*arguments)
        except Exception:
            return {"error": traceback.format_exc()}


def main(names):
    write_shop("shop", 48)
    write_csv("houses.csv", tables.houses(48))
    tables.write_sounds("sounds")
    speech.write_manifest("transcripts.csv")
    speech.save_whisper("models/whisper")
    speech.save_ctc("models/ctc")
    shapes.write_coco("objects.json", shapes.scenes(12))
    tagged.write_for_docs()
    masks.write_masks("cells", 20)
    write_squad("questions.json", articles(10))
    save_reader("models/reader")
    shapes.save_detector("models/detector")
    image_pairs.write_table("image_pairs.csv", 40)
    text_pairs.write_all()
    text_pairs.save_encoder("models/embedder")
    masked_words.save_encoder(folder="models/masked")
    Path("texts.txt").write_text("\n".join(masked_words.sentences(40)))
    write_directions("clips")
    write_coco("coco")
    write_vqa("vqa")
    writers.save_models("models")
    writers.write_pictures(".", 30)
    rewards.write_prompts("prompts.jsonl", 30)
    preferences.write_pairs("preferences.jsonl", 30)
    for name, turns in (("pairs", 1), ("turns", 2)):
        writers.write_chats(f"{name}.jsonl", writers.conversations(30, turns))
    devices.synchronize = lambda _: second_device.note_wait("synchronize")
    chosen = {name: words for name, words in jobs().items() if name in (names or [name])}
    planted = PLANTED.keys() & chosen.keys()
    found = {
        "jobs": {name: attempt(check, name, words) for name, words in chosen.items()},
        "planted": {name: attempt(check, f"planted in {name}", chosen[name], patch=PLANTED[name]) for name in planted},
    }
    found |= {function.__name__: attempt(function) for function in (evaluation_waits, horovod_without_cuda)}
    Path("outcomes.json").write_text(json.dumps(found))


if __name__ == "__main__":
    from tests.devices import suite  # The module that configs name, and not a second copy of it.

    suite.main(sys.argv[1:])
