"""A model, an objective and a dataset that do not suit each other."""

from pathlib import Path

import pytest

import framework
from tests.support.multimodal import CONV, WORDS, shop, write_coco, write_shop

DUAL = ["model=dual_encoder", *CONV, *WORDS]
TWO_SIZES = """
defaults:
  - model: cnn_lstm
dataset:
  _target_: framework.data.Mixture
  datasets:
    small:
      _target_: framework.data.COCOCaptions
      root: coco
      mismatch: 0.5
      image_processor: {_target_: framework.data.ImageProcessor, size: 8}
    large: {_target_: framework.data.COCOCaptions, root: coco, mismatch: 0.5}
training: {max_updates: 4}
"""


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ([*shop("shop"), "model=cnn_lstm", "objective=multi_label"], "dataset.columns.labels=tags"),
        ([*shop("shop"), *DUAL], "objective=contrastive"),
        (["dataset=coco_captions", "dataset.root=coco", *DUAL], "objective=contrastive"),
    ],
)
def test_the_wrong_objective_is_named(words, remedy):
    write_shop("shop", count=20)
    write_coco("coco")
    with pytest.raises(framework.ConfigError, match=remedy):
        framework.train(None, [*words, "training.max_updates=1"])


def test_tasks_with_unlike_images_are_named_and_the_remedy_works():
    write_coco("coco")
    Path("both.yaml").write_text(TWO_SIZES)
    with pytest.raises(framework.ConfigError, match=r"small has \[3, 8, 8\], large has \[3, 64, 64\]"):
        framework.train("both.yaml")
    assert framework.train("both.yaml", ["model.image_encoder.image_shape=[3,16,16]"])["test"]["num_samples"] == 32
