"""Generated images with texts, in each layout that Lockstep reads; and every model in a tiny size."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

import framework
from framework.data.builder import SPLITS

COLOURS = ("blue", "red", "green", "yellow", "white", "purple", "cyan", "black")
_FILLERS = ("a", "very", "nice", "old", "thing", "for", "sale", "here")


def paint(path, colour, random, side=16):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.asarray(Image.new("RGB", (side, side), colour)) // 4 * 3
    Image.fromarray(pixels + random.integers(0, 60, pixels.shape, np.uint8)).save(path)


def write_shop(folder, count=320):
    """The picture has the colour and the title has the size, so either alone gives the category half of the time."""
    random, rows, folder = np.random.default_rng(0), [], Path(folder)
    (folder / "features").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        colour, size = COLOURS[number % 2], ("small", "large")[number // 2 % 2]
        paint(folder / "photos" / f"{number}.png", colour, random)
        regions = random.normal(size=(random.integers(2, 15), 6)) / 2
        regions[:, number % 2] += 2
        np.savez(folder / "features" / f"{number}.npz", features=regions, boxes=random.random((len(regions), 4)))
        words = random.permutation([size, *random.choice(_FILLERS, random.integers(1, 6))])
        rows.append({"id": f"{number:05}", "photo": f"{number}.png", "title": " ".join(words)})
        rows[-1] |= {"category": f"{size} {colour}"}
    write_csv(folder / "items.csv", rows)
    return rows


def write_csv(path, rows, **options):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)


def write_json_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def write_coco(root, images=24, subsets=("train2017", "val2017")):
    """Two captions for each picture, which name its colour. Each subset goes through the colours in turn."""
    random, root = np.random.default_rng(1), Path(root)
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    for first, subset in zip((1000, 2000), subsets, strict=True):
        content = {"info": {}, "images": [], "annotations": []}
        for number in range(first, first + (images if first == 1000 else len(COLOURS))):
            colour = COLOURS[number % len(COLOURS)]
            paint(root / subset / f"{number:012}.jpg", colour, random)
            content["images"].append({"id": number, "file_name": f"{number:012}.jpg"})
            for turn, caption in enumerate((f"A {colour} square.\n", f"Something {colour}")):
                content["annotations"].append({"id": 2 * number + turn, "image_id": number, "caption": caption})
        (root / "annotations" / f"captions_{subset}.json").write_text(json.dumps(content))


def write_vqa(root, images=16):
    """Seven people name the colour, two more do so with an article, and one differs."""
    random, root = np.random.default_rng(2), Path(root)
    for first, subset in ((100, "train2014"), (200, "val2014"), (300, "test2015")):
        questions, annotations = [], []
        for number in range(first, first + images):
            colour = COLOURS[number % 2]
            paint(root / subset / f"COCO_{subset}_{number:012}.jpg", colour, random)
            questions.append({"image_id": number, "question": "What colour is it?", "question_id": number * 1000})
            given = [colour] * 7 + [f"The {colour}"] * 2 + ["dark"]
            answers = [{"answer": text, "answer_id": place} for place, text in enumerate(given, 1)]
            annotations.append({"question_id": number * 1000, "image_id": number, "answers": answers})
        (root / f"v2_OpenEnded_mscoco_{subset}_questions.json").write_text(json.dumps({"questions": questions}))
        if subset != "test2015":
            (root / f"v2_mscoco_{subset}_annotations.json").write_text(json.dumps({"annotations": annotations[::-1]}))


def write_memes(root, count=24):
    """Made-up records in the layout of Hateful Memes, whose test split has no labels."""
    random, root = np.random.default_rng(3), Path(root)
    for first, name in ((1000, "train"), (2000, "dev_seen"), (3000, "test_seen")):
        rows = []
        for number in random.permutation(range(first, first + count)).tolist():
            paint(root / "img" / f"{number:05}.png", COLOURS[number % 2], random)
            label = {} if name == "test_seen" else {"label": number % 2}
            rows.append({"id": number, "img": f"img/{number:05}.png", **label, "text": "look at this"})
        write_json_lines(root / f"{name}.jsonl", rows)


def prepared(kind=None, **arguments):
    """A builder as a rank has it, after another instance has prepared the data."""
    kind, arguments = kind or framework.data.Annotations, {"data_dir": "cache", **arguments}
    kind(**arguments).prepare_data()
    return kind(**arguments)


def contents(builder):
    """Each split's items, with tensors as lists."""
    splits = {split: dataset for split in SPLITS if (dataset := builder.load(split)) is not None}
    return {
        split: [
            {key: value.tolist() if hasattr(value, "tolist") else value for key, value in dataset[index].items()}
            for index in range(len(dataset))
        ]
        for split, dataset in splits.items()
    }


def shop(folder):
    """The overrides for the data of `write_shop`."""
    return [
        *("dataset=annotations", f"dataset.root={folder}", "dataset.train=items.csv", "dataset.images=photos"),
        *("dataset.features=features", "dataset.columns={image:photo,text:title,label:category}"),
        *("dataset.image_processor.size=16", "dataset.test_fraction=0.25"),
    ]


_BERT = "hidden_size:32,num_hidden_layers:1,num_attention_heads:4,intermediate_size:32,max_position_embeddings:64"
_BERT += ",initializer_range:0.15"  # The default suits a width of 768.
CONV = ["model/image_encoder=conv", "model.image_encoder.channels=[8,16]"]
REGIONS = ["model/image_encoder=regions", "model.image_encoder.size=16"]
LSTM = ["model/text_encoder=lstm", "model.text_encoder.size=16", "model.text_encoder.word_size=16"]
WORDS = ["model/text_encoder=bag_of_words", "model.text_encoder.size=16"]
BERT = ["model.text_encoder.name=null", f"model.text_encoder.config={{{_BERT}}}"]
_SMALL_HEAD = "model.heads.classification.hidden=[32]"
_HEAD = "model.heads.classification._target_=framework.models.ClassificationHead"

TINY = {
    "image_only": ["model=image_only", *CONV],
    "text_only": ["model=text_only", *BERT],
    **{
        name: ["model=concat", f"model.fusion={name}", "model.size=32", *CONV, *WORDS]
        for name in ("concat", "product", "gated", "mlb", "mfb")
    },
    "late_fusion": ["model=late_fusion", *CONV, *WORDS],
    "cnn_lstm": ["model=cnn_lstm", "model.size=32", *CONV, *LSTM],
    "butd": ["model=butd", "model.size=32", _SMALL_HEAD, *REGIONS, *LSTM],
    "pythia": ["model=pythia", "model.size=32", _SMALL_HEAD, *CONV, *LSTM],
    "mmbt": ["model=mmbt", *REGIONS, *BERT],
    "visual_bert": ["model=visual_bert", "model.name=null", f"model.config={{{_BERT}}}", *REGIONS],
    "vilt": ["model=vilt", "model.name=null", f"model.config={{{_BERT},patch_size:8}}"],
    "vilbert": ["model=vilbert", "model.size=32", "model.layers=1", "model.attention_heads=2", *REGIONS, *BERT],
    "dual_encoder": ["model=dual_encoder", "model.size=32", _HEAD, *CONV, *WORDS],
    "transformers": [
        *("model=transformers", "model.name=null", "model.model_class=VisualBertForVisualReasoning"),
        f"model.config={{model_type:visual_bert,visual_embedding_dim:6,{_BERT}}}",
    ],
}
