"""Each pretrained family beside its own library, from raw text or a photograph."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch.testing import assert_close

import framework
from tests.support import runs
from tests.support.multimodal import write_json_lines

pytestmark = pytest.mark.hub

TEXTS = ["A temple roof, above the trees!", "An orange flower in the Café's garden; it wasn't there last year.", "Ok"]
BERT, MINILM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT, SIGLIP = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "google/siglip-base-patch16-224"
ROBERTA, GPT2, T5 = "distilbert/distilroberta-base", "distilbert/distilgpt2", "google-t5/t5-small"
RESNET, VIT, DINO = "microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small"


@pytest.fixture(scope="module")
def library():
    import transformers

    return transformers


@pytest.fixture
def photos(tmp_path):
    """Two real photographs, and an upright cut of one, with odd sides."""
    temple, flower = (Image.fromarray(load_sample_image(f"{name}.jpg")) for name in ("china", "flower"))
    for number, image in enumerate([temple, flower, temple.crop((100, 0, 391, 427))]):
        image.save(tmp_path / f"{number}.jpg", quality=95)
    yield [Image.open(tmp_path / f"{number}.jpg").convert("RGB") for number in range(3)]
    shutil.rmtree(tmp_path / "run", ignore_errors=True)  # Some take a gigabyte.


def trained(inputs, *words, labels="aba"):
    """A run that changes no weight: its rows of predictions, those of its export, and that."""
    samples = [{"text": text, "image": f"{number}.jpg"} for number, text in enumerate(TEXTS)]
    samples = [{name: sample[name] for name in inputs} for sample in samples]
    write_json_lines("rows.jsonl", [sample | {"label": label} for sample, label in zip(samples, labels, strict=True)])
    data = ["dataset=annotations", "dataset.train=rows.jsonl", "dataset.val=rows.jsonl", "env.save_dir=run"]
    still = ["optimizer={_target_:torch.optim.SGD,lr:0}", "training.max_updates=1", "loggers.tensorboard=null"]
    if "image" in inputs:  # Trials of the memory would take these large models a third of their time.
        still.append("training.micro_batch_size=null")
    framework.train(None, [*data, *still, *words])
    predicted = framework.train("run/config.yaml", ["run_type=predict", "prediction.split=val"])
    model = framework.load_model("run")
    return runs.json_lines(predicted.save_dir / "predictions/val.jsonl"), model.predict_batch(samples), model


def assert_gives(outcome, key, expected):
    for rows in outcome[:2]:
        assert_close(torch.tensor([row[key] for row in rows]), expected.detach(), atol=1e-4, rtol=0)


def assert_pools(outcome, expected):
    """The new head is linear, so the scores show the encoder's vectors."""
    module = outcome[2].module
    assert_gives(outcome, "scores", module.heads["classification"].layers(expected))


def with_the_runs_head(kind, name, model, **options):
    """The library's model, with whatever weights the checkpoint lacks taken from the run."""
    network, report = kind.from_pretrained(name, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    new = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    new |= {name for name, _ in network.named_buffers()}  # The one update has moved BatchNorm's statistics.
    network.load_state_dict({k: v for k, v in model.module.network.state_dict().items() if k in new}, strict=False)
    return network.eval()


@pytest.mark.parametrize("name", [BERT, ROBERTA, SENTIMENT, MINILM, GPT2, T5])
def test_a_text_model_with_a_head(name, library, photos):
    outcome = trained(["text"], "model=transformers", f"model.name={name}", labels=["positive", "negative", "positive"])
    network = with_the_runs_head(library.AutoModelForSequenceClassification, name, outcome[2], num_labels=2)
    tokenizer = library.AutoTokenizer.from_pretrained(name)
    assert_gives(
        outcome, "scores", torch.cat([network(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    )


@pytest.mark.parametrize(("name", "position"), [(BERT, 0), (ROBERTA, 0), (SENTIMENT, 0), (GPT2, -1), (T5, 0)])
def test_a_text_model_without_a_head(name, position, library, photos):
    outcome = trained(["text"], "model=text_only", f"model.text_encoder.name={name}")
    network = (library.T5EncoderModel if name == T5 else library.AutoModel).from_pretrained(name)
    tokenizer = library.AutoTokenizer.from_pretrained(name)
    states = [network(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, position] for text in TEXTS]
    assert_pools(outcome, torch.stack(states))


def test_a_sentence_encoder_pools_as_its_library_does_and_a_run_without_a_record_as_it_did(library, photos):
    from sentence_transformers import SentenceTransformer

    outcome = trained(["text"], "model=text_only", f"model.text_encoder.name={MINILM}")
    before_unit_length = SentenceTransformer(modules=list(SentenceTransformer(MINILM))[:2])
    assert_pools(outcome, torch.from_numpy(before_unit_length.encode(TEXTS)))

    record, described = (json.loads(Path(name).read_text()) for name in ("run/run.json", "run/model/model.json"))
    assert record.pop("pretrained") == described.pop("pretrained") != {}
    del described["model"]["text_encoder"]["pooling"]
    Path("run/run.json").write_text(json.dumps(record))
    Path("run/model/model.json").write_text(json.dumps(described))
    inputs = library.AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    first = library.AutoModel.from_pretrained(MINILM)(**inputs).last_hidden_state[:, 0]
    for words in (["training.max_updates=2"], ["checkpoint.init_from=run", "env.save_dir=next"]):
        old = framework.load_model("run").predict_batch([{"text": text} for text in TEXTS])
        model = framework.load_model(framework.train("run/config.yaml", words).save_dir)
        assert_pools((old, model.predict_batch([{"text": text} for text in TEXTS]), model), first)


@pytest.mark.parametrize("classes", [None, "[positive,negative]"])
def test_a_trained_head_keeps_the_meaning_of_its_classes(classes, library, photos):
    words = ["model=transformers", f"model.name={SENTIMENT}", *[f"dataset.classes={classes}"] * bool(classes)]
    *outcomes, _ = trained(["text"], *words, labels=["positive", "negative", "positive"])
    expected = library.pipeline("text-classification", SENTIMENT)(TEXTS)
    for rows in outcomes:
        assert [row["label"] for row in rows] == [row["label"].lower() for row in expected]
        assert [row["confidence"] for row in rows] == pytest.approx([row["score"] for row in expected], abs=1e-4)


@pytest.mark.parametrize("name", [RESNET, VIT, DINO])
@pytest.mark.parametrize("head", ["trained", "new", "none"])
def test_an_image_model(name, head, library, photos):
    words = ["model=transformers", f"model.name={name}", "model.model_class=AutoModelForImageClassification"]
    kind, options, key = library.AutoModelForImageClassification, {"num_labels": 2}, "logits"
    if head == "none":
        words += ["model.model_class=AutoModel", "model.outputs={pooler_output:scores}", "metrics.accuracy=null"]
        words += ["losses={cross_entropy:null,size:{_target_:lab.parts.Size}}", f"env.user_dir={runs.LAB}"]
        kind, options, key = library.AutoModel, {}, "pooler_output"
    elif head == "trained":
        words, options = [*words, f"model.num_classes={library.AutoConfig.from_pretrained(name).num_labels}"], {}
    outcome = trained(["image"], *words)
    pixels = library.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    assert_gives(outcome, "scores", with_the_runs_head(kind, name, outcome[2], **options)(**pixels)[key])


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
def test_a_timm_model(name, photos):
    import timm

    outcome = trained(
        ["image"], "model=image_only", f"model.image_encoder.name={name}", "model.image_encoder.frozen=true"
    )
    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_pools(outcome, network(torch.stack(list(map(transform, photos)))))


def test_siglip_gives_its_embeddings_and_starts_at_its_temperature(library, photos):
    words = ["model=transformers", f"model.name={SIGLIP}", "model.model_class=SiglipModel", "objective=contrastive"]
    outcome = trained(["text", "image"], *words)
    inputs = library.AutoProcessor.from_pretrained(SIGLIP)(
        text=TEXTS, images=photos, padding="max_length", return_tensors="pt"
    )
    network = library.SiglipModel.from_pretrained(SIGLIP)
    with torch.no_grad():
        expected = network(**inputs)
    for key in ("text_embeds", "image_embeds"):
        assert_gives(outcome, key, expected[key])
    losses = [torch.nn.functional.cross_entropy(scores, torch.arange(3)) for scores in expected[:2]]
    assert runs.result("run")["val"]["loss"] == pytest.approx(np.mean(losses), abs=1e-3)
    shutil.rmtree("run")
    encoder = trained(["text"], "model=text_only", f"model.text_encoder.name={SIGLIP}")
    assert_pools(encoder, expected.text_model_output.pooler_output)
