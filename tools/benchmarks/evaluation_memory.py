"""Peak resident memory of scoring generated images, and of scoring ten times as many with the same run.

python tools/benchmarks/evaluation_memory.py {segmentation,detection} [--images 100]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, BOX = 256, 64
_BACKBONE = "{model_type:resnet,embedding_size:8,hidden_sizes:[8,8,8,8],depths:[1,1,1,1],out_indices:[4]}"
_DETR = "model_type:detr,d_model:32,encoder_layers:1,decoder_layers:1,encoder_ffn_dim:16,decoder_ffn_dim:16"
# Tiny models, so that what an evaluation keeps would stand out.
MODELS = {
    "segmentation": ["model.name=null", "model.channels=[4,4]"],
    "detection": [
        "model.name=null",
        f"model.config={{{_DETR},backbone_config:{_BACKBONE}}}",
        f"model.image_size={SIDE}",
    ],
}


def write_coco(folder: Path, count: int) -> Path:
    """Each image has one bright square, with its box and its outline."""
    random, images, annotations = np.random.default_rng(count), [], []
    folder.mkdir()
    for number in range(count):
        pixels = np.full((SIDE, SIDE, 3), random.integers(100, size=3), np.uint8)
        left, top = random.integers(SIDE - BOX, size=2).tolist()
        right, bottom = left + BOX, top + BOX
        pixels[top:bottom, left:right] = 255
        Image.fromarray(pixels).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": SIDE, "height": SIDE})
        square = {"bbox": [left, top, BOX, BOX], "segmentation": [[left, top, right, top, right, bottom, left, bottom]]}
        annotations.append({"id": number, "image_id": number, "category_id": 1} | square)
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "square"}]}
    (path := folder / "instances.json").write_text(json.dumps(content))
    return path


def peak_of(*words: str) -> float:
    """Run one command of Lockstep, and return its peak memory in MB."""
    with subprocess.Popen([sys.executable, "-m", "framework", *words], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: train {' '.join(words)}")
    return usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=MODELS)
    parser.add_argument("--images", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, counts = Path(name), (options.images, 10 * options.images)
        places = [
            f"dataset.train={write_coco(folder / 'train', 21)}",
            f"env.data_dir={name}",
            f"env.save_dir={name}/run",
        ]
        peak_of(f"task={options.task}", *MODELS[options.task], *places, "training.max_updates=1", "training.device=cpu")
        few, many = (
            peak_of(
                f"config={name}/run/config.yaml", "run_type=test", f"dataset.test={write_coco(folder / str(own), own)}"
            )
            for own in counts
        )
    print(f"{counts[0]:,} images: {few:.0f} MB. {counts[1]:,} images: {many:.0f} MB. Ratio: {many / few:.3f}")
