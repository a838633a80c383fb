"""Real weights from the hub."""

import json
import shutil
import sys

import pytest
import torch

import framework
from tests.support.multimodal import shop, write_shop
from tests.support.processes import BIN

pytestmark = pytest.mark.hub

BERT, RESNET = "google/bert_uncased_L-2_H-128_A-2", "resnet18.a1_in1k"


def test_mmbt_starts_as_its_sources_and_its_export_needs_no_hub(tmp_path, start):
    import timm
    import transformers

    write_shop(tmp_path / "shop", count=24)
    words = [*shop("shop"), "model=mmbt", f"model.image_encoder.name={RESNET}", f"model.text_encoder.name={BERT}"]
    words += ["dataset.image_processor.size=64", "model.image_encoder.frozen=true", "optimizer.lr=0"]
    trained = framework.train(None, [*words, "training.max_updates=1"])
    shutil.move(trained.save_dir / "model", tmp_path / "copy")
    model = framework.load_model(tmp_path / "copy")

    texts, image = ["A giraffe, behind a café's fence.", "Two"], torch.randn(2, 3, 64, 64)
    theirs, process = (
        transformers.AutoTokenizer.from_pretrained(BERT)(texts, padding=True, return_tensors="pt"),
        model.processors["text"],
    )
    batch, length = process.collate([process(text) for text in texts]), theirs["input_ids"].shape[1]
    assert torch.equal(batch["input_ids"][:, :length], theirs["input_ids"])
    expected, mask = (
        transformers.AutoModel.from_pretrained(BERT)(**theirs).last_hidden_state,
        theirs["attention_mask"].bool(),
    )
    torch.testing.assert_close(
        model.module.text_encoder(batch).tokens[:, :length][mask], expected[mask], atol=1e-5, rtol=0
    )
    resnet = timm.create_model(RESNET, pretrained=True, num_classes=0).eval()
    torch.testing.assert_close(model.module.image_encoder({"image": image}).pooled, resnet(image), atol=1e-5, rtol=0)

    elsewhere = {"HF_HOME": tmp_path / "empty", "HF_HUB_CACHE": tmp_path / "empty", "HF_HUB_OFFLINE": 1}
    output = start(BIN / "lockstep", "infer", "copy", "--image=shop/photos/0.png", "--text=a small one", env=elsewhere)
    here = model.predict(image="shop/photos/0.png", text="a small one")
    assert json.loads(output.expect(0))["confidence"] == pytest.approx(here["confidence"], abs=1e-5)


def test_a_missing_library_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(framework.ConfigError, match="Run: pip install timm"):
        framework.train("digits", ["model=image_only"])
