"""Video models against their own libraries."""

import numpy as np
import pytest
import torch
import torchvision
import transformers

import framework
from framework.data import VideoProcessor
from framework.errors import ConfigError
from framework.models import VideoClassifier
from framework.utils.pretrained import quiet_transformers
from tests.support.videos import DIRECTIONS, decoded, moving, write_directions, write_video

SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
VIDEO = {**SIZES, "intermediate_size": 16, "image_size": 32, "num_frames": 4}
CROP = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
PREDICTOR = {"pred_hidden_size": 24, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2, "num_pooler_layers": 1}
KINDS = {
    "VideoMAE": (VIDEO, CROP),
    "Timesformer": (VIDEO, CROP),
    "Vivit": (VIDEO, CROP),
    "VJEPA2": ({**SIZES, **PREDICTOR, "crop_size": 32, "frames_per_clip": 4}, {"crop_size": 32}),
}
TASK = ["task=video_classification", "dataset.train=clips", "training.max_updates=1"]


def save_model(kind):
    settings, geometry = KINDS[kind]
    config = getattr(transformers, f"{kind}Config")(
        **settings, id2label=dict(enumerate(DIRECTIONS)), initializer_range=0.3
    )
    network = transformers.AutoModelForVideoClassification.from_config(config).eval()
    processor = getattr(transformers, f"{kind}VideoProcessor")(**geometry)
    with quiet_transformers():
        network.save_pretrained(kind)
        processor.save_pretrained(kind)
    return network, processor


@pytest.fixture
def wide():
    """A clip of 12 frames, and those in the middles of its quarters."""
    path = write_video("wide.mp4", [np.tile(frame, (1, 2, 1)) for frame in moving("up", 0, 12, 48)])
    return path, np.stack(decoded(path)[0][1::3])


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_transformers_keeps_its_classes_and_computes_the_same(kind, wide):
    (network, processor), (path, frames) = save_model(kind), wide
    write_directions("clips", 3)
    run = framework.train(None, [*TASK, f"model.name={kind}", "optimizer.lr=0"])
    model = framework.load_model(run.save_dir)
    assert model.info["classes"] == list(DIRECTIONS)
    with torch.no_grad():
        expected = network(**processor(list(frames), return_tensors="pt")).logits[0]
    assert model.predict(video=path)["scores"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_another_number_of_frames_is_taken_or_refused():
    """It is issue 58 of MCG-NJU/VideoMAE that other lengths fail in the middle of the model."""
    write_directions("clips", 3)
    for kind in ("VideoMAE", "Vivit"):
        save_model(kind)
    words = [*TASK, "dataset.video_processor.frames=2"]
    run = framework.train(None, [*words, "model.name=VideoMAE", "model.lora={r:2}"])
    assert framework.load_model(run.save_dir, base="VideoMAE").predict(video="clips/up/0.mp4")["label"] in DIRECTIONS
    with pytest.raises(ConfigError, match=r"Set dataset.video_processor.frames=4"):
        framework.train(None, [*words, "model.name=Vivit"])


def test_a_model_of_torchvision_computes_the_same(wide):
    path, frames = wide
    processor = VideoProcessor(4)
    processor.configure(VideoClassifier.checkpoint_decides("mc3_18")["needs"]["video"])
    theirs = torchvision.models.video.MC3_18_Weights.DEFAULT.transforms()(torch.from_numpy(frames).permute(0, 3, 1, 2))
    ours = processor(path)["video"]
    assert torch.allclose(ours.transpose(0, 1), theirs, atol=1e-5)
    model = VideoClassifier([2, 3, 16, 16], 3, "mc3_18", pretrained=False).eval()
    (network := torchvision.models.video.mc3_18(num_classes=3).eval()).load_state_dict(model.network.state_dict())
    with torch.no_grad():
        assert torch.allclose(
            model({"video": ours[None, ..., :16, :16]})["scores"], network(theirs[None, ..., :16, :16]), atol=1e-5
        )


@pytest.mark.slow
def test_an_image_model_of_transformers_reads_whole_frames_in_their_order(wide):
    with quiet_transformers():
        transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, **SIZES)).save_pretrained("dino")
        transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained("dino")
    write_directions("clips", 3)
    model = framework.load_model(framework.train(None, [*TASK, "model.name=dino"]).save_dir)
    assert model.processors["video"].export_arguments()["preset"] is None
    video = model.batch([{"video": wide[0]}])["video"]
    assert not torch.allclose(model.run({"video": video})["scores"], model.run({"video": video.flip(1)})["scores"])
