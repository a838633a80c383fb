"""The models, beside their own libraries."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image
from sklearn.metrics import jaccard_score

import framework
from framework.utils.pretrained import quiet_transformers
from tests.support import runs
from tests.support.masks import scene, write_masks

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
SHAPES = [(24, 32), (41, 30), (30, 57)]


def of_many_sizes(number):
    return scene(number, SHAPES[number % 3])


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": "timm/test_resnet"},
        {"name": "test_vit"},
        {"name": "torchvision/squeezenet1_1"},
        {"config": {"model_type": "vit", "image_size": 28, "patch_size": 14, **SIZES}},
        {"config": {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}},
        {"config": {"model_type": "swin", "embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}},
        pytest.param({"name": "torchvision/swin_t"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_unet_takes_any_encoder_at_a_size_that_no_stride_divides(arguments):
    """https://github.com/qubvel-org/segmentation_models.pytorch/issues/93"""
    model = framework.models.Segmenter(5, [3, 70, 105], pretrained=False, channels=[4], **arguments)
    scores = model({"image": (image := torch.randn(2, 3, 70, 105))})["scores"]
    assert scores.shape == (2, 5, 70, 105)
    scores.square().sum().backward()
    first = next(own for own in model.network.encoder.parameters() if own.dim() == 4)
    assert first.grad.any()
    again = framework.models.Segmenter(5, [3, 70, 105], channels=[4], **arguments | model.export_arguments())
    again.load_state_dict(model.state_dict())
    assert torch.equal(again.eval()({"image": image})["scores"], model.eval()({"image": image})["scores"])


def test_deeplab_trains_on_a_last_batch_of_one():
    """https://github.com/msminhas93/DeepLabv3FineTuning/issues/5"""
    model = framework.models.Segmenter(2, [3, 32, 32], "deeplabv3_mobilenet_v3_large", pretrained=False)
    assert model({"image": torch.randn(1, 3, 32, 32)})["scores"].isfinite().all()
    assert all(module.training for module in model.modules())


@pytest.fixture
def segformer():
    torch.manual_seed(0)
    sizes = {"hidden_sizes": [4, 8], "depths": [1, 1], "num_attention_heads": [1, 1], "sr_ratios": [2, 1]}
    labels = dict(enumerate(["sky", "blue", "Background", "red"]))
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, decoder_hidden_size=8, id2label=labels, initializer_range=0.5, **sizes
    )
    network = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessorPil(size={"height": 48, "width": 40}, image_mean=[0.2, 0.3, 0.4])
    with quiet_transformers():
        network.save_pretrained("segformer")
        processor.save_pretrained("segformer")
    write_masks("set", 6, scene=of_many_sizes)
    return network, processor


@torch.no_grad()
def test_a_segformer_gives_the_masks_of_transformers_and_keeps_its_classes_by_name(segformer):
    network, processor = segformer
    words = ["task=segmentation", "model.name=segformer", "dataset.test=set", "loggers=null"]
    named = "dataset.classes=[background,red,blue]"
    with pytest.raises(framework.ConfigError, match="could be the value 0 or 1"):
        framework.train(None, [*words, "run_type=test"])
    result = framework.train(None, [*words, named, "run_type=test"])
    true, predicted = [], []
    for picture, classes in map(of_many_sizes, range(6)):
        output = network(**processor(picture, return_tensors="pt"))
        predicted += processor.post_process_semantic_segmentation(output, [classes.shape])[0].flatten().tolist()
        true += np.array([2, 3, 1])[classes].flatten().tolist()
    assert len(set(predicted)) > 2
    ious = dict(zip(["sky", "blue", "background", "red"], jaccard_score(true, predicted, average=None), strict=True))
    assert {name: result["test"][f"iou/{name}"] for name in ious} == pytest.approx(ious, abs=1e-9)
    assert result["test"]["miou"] == pytest.approx(np.mean(list(ious.values())))


def test_fine_tuning_keeps_the_rows_of_known_classes_and_the_statistics(segformer):
    words = ["task=segmentation", "model.name=segformer", "dataset.train=set", "loggers=null", "optimizer.lr=0"]
    framework.train(
        None, [*words, "dataset.classes=[background,new,blue]", "training.max_updates=1", "env.save_dir=run"]
    )
    ours, theirs = runs.weights("run"), segformer[0].decode_head
    assert torch.equal(ours["network.network.decode_head.classifier.weight"][[0, 2]], theirs.classifier.weight[[2, 1]])
    assert torch.equal(ours["network.network.decode_head.batch_norm.running_mean"], theirs.batch_norm.running_mean)
    Path("segformer").rename("gone")
    assert framework.load_model("run").predict(image="set/images/1.png")["mask"].size == (30, 41)


@pytest.mark.slow
def test_a_model_of_torchvision_gives_its_own_masks_in_a_batch_of_many_sizes_and_as_onnx():
    from framework.cli import lockstep

    torch.manual_seed(0)
    name, models = "lraspp_mobilenet_v3_large", torchvision.models
    network, weights = models.get_model(name, weights_backbone=None), models.get_model_weights(name).DEFAULT
    preset = weights.transforms(resize_size=48)  # In place of 520, for speed.
    write_masks("set", 3, scene=of_many_sizes)
    with torch.no_grad():
        norms = [own for own in network.modules() if isinstance(own, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0  # With the statistics that it starts with, all pixels would get one class.
        network(torch.stack([preset(scene(number)[0]) for number in range(4)]))
        for norm in norms:
            norm.running_var += norm.running_var.mean() / 4  # Or random weights would magnify the export's rounding.
    words = ["task=segmentation", f"model.name={name}", "loggers=null", "dataset.test=set"]
    stand_ins = {"get_state_dict": lambda *_, **__: network.state_dict(), "transforms": lambda _: preset}
    with mock.patch.multiple(type(weights), **stand_ins):
        folder = Path(framework.train(None, [*words, "run_type=predict"]).save_dir, "predictions")
        training = ["dataset.train=set", "dataset.test=null", "training.max_updates=1", "env.save_dir=run"]
        framework.train(None, [*words, *training])
    for number, row in enumerate(runs.json_lines(folder / "test.jsonl")):
        picture, classes = of_many_sizes(number)
        with torch.no_grad():
            scores = network.eval()(preset(picture)[None])["out"]
        expected = torch.nn.functional.interpolate(scores, classes.shape, mode="bilinear")[0].argmax(0)
        assert len(expected.unique()) > 1
        assert np.array_equal(Image.open(folder / row["mask"]), expected)
        assert row["shares"].keys() == {weights.meta["categories"][own].strip("_") for own in expected.unique()}
    assert lockstep.main(["export", "run", "--format=onnx", "--to=onnx"]) == 0  # It compares its example's mask.


@torch.no_grad()
def test_a_head_that_is_not_the_last_layer_keeps_its_rows():
    backbone = transformers.ConvNextConfig(hidden_sizes=[4] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4])
    sizes = {"hidden_size": 4, "auxiliary_in_channels": 4, "auxiliary_channels": 4, "initializer_range": 0.5}
    config = transformers.UperNetConfig(backbone_config=backbone, id2label=dict(enumerate("abc")), **sizes)
    network, image = transformers.UperNetForSemanticSegmentation(config).eval(), torch.randn(1, 3, 64, 64)
    with quiet_transformers():
        network.save_pretrained("upernet")
    model = framework.models.Segmenter(2, [3, 64, 64], "upernet", classes=["c", "a"]).eval()
    assert torch.allclose(model({"image": image})["scores"], network(image).logits[:, [2, 0]], atol=1e-5)


def test_a_model_that_predicts_sets_of_objects_is_refused():
    with pytest.raises(ValueError, match="predicts a set of objects"):
        framework.models.Segmenter(2, [3, 32, 32], config={"model_type": "mask2former"})
