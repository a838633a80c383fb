"""Generated data and tiny random encoders, in the places where shipped configs and the docs name real ones."""

import gzip
from pathlib import Path

from framework.config.composition.compose import compose
from framework.utils.pretrained import quiet_transformers
from tests.support import (
    image_pairs,
    masks,
    multimodal,
    preferences,
    rewards,
    shapes,
    speech,
    tables,
    tagged,
    text_pairs,
    videos,
    writers,
)
from tests.support.generated import write_fashion, write_photos
from tests.support.questions import articles, save_reader, write_squad

_BERT = "hidden_size:16,num_hidden_layers:1,num_attention_heads:2,intermediate_size:16"


def write_all():
    """In the working directory, under the names that the docs use."""
    write_photos(Path("photos"), each=30)
    write_fashion(Path("fashion"))
    rows = multimodal.write_shop("shop", count=160)
    multimodal.write_csv("shop/new.csv", [{"photo": row["photo"], "title": row["title"]} for row in rows[:3]])
    write_photos(Path("flower_photos"), each=30)
    Path("BANKING77").mkdir()
    for name in ("train", "test"):
        questions = [{"text": f"{row['title']} {name}", "category": row["category"]} for row in rows]
        multimodal.write_csv(f"BANKING77/{name}.csv", questions)
    _write_for_tasks(rows)
    multimodal.write_coco("COCO")
    shapes.write_coco("objects.json", shapes.scenes(12))
    for seed, subset in enumerate(("train2017", "val2017")):
        shapes.write_coco(f"COCO/annotations/instances_{subset}.json", shapes.scenes(10, seed), f"COCO/{subset}")
    for seed, name in enumerate(("questions.json", "SQUAD/train-v1.1.json", "SQUAD/dev-v1.1.json")):
        write_squad(name, articles(10, seed))
    save_reader("models/reader")
    shapes.save_detector("models/detector")
    tagged.write_for_docs()
    text_pairs.write_all()
    masks.write_masks("cells")
    masks.write_nuclei("NUCLEI")
    multimodal.write_vqa("VQA")
    multimodal.write_memes("MEMES")
    tables.write_fuel("FUEL")
    multimodal.write_csv("houses.csv", tables.houses())
    tables.write_sounds("recordings", name="{label}_someone_{index}.wav")
    tables.write_sounds("sounds")
    speech.write_manifest("transcripts.csv")
    speech.write_manifest("AN4/train.csv")
    speech.write_manifest("AN4/test.csv", 4, first=24)
    speech.save_whisper("models/whisper")
    tables.write_shards("shards")
    videos.write_directions("clips", 5)
    videos.write_narrated("clips.csv")
    writers.save_models("models")
    writers.write_chats("chats.jsonl", chats := writers.conversations(40))
    rewards.write_prompts("prompts.jsonl", 20)
    rewards.write_gsm8k("GSM8K")
    preferences.write_pairs("pairs.jsonl", 36)
    Path("OASST").mkdir()
    pairs = preferences.write_pairs("OASST/train.jsonl", 54)
    multimodal.write_json_lines("OASST/train.jsonl", pairs[:48])
    multimodal.write_json_lines("OASST/test.jsonl", pairs[48:])
    for folder in ("SHAKESPEARE", "E2E"):
        Path(folder).mkdir()
    speeches = [turn["content"] for turns in writers.conversations(120) for turn in turns]
    Path("SHAKESPEARE/input.txt").write_text("\n".join(speeches))
    for first, name in ((0, "trainset.csv"), (32, "devset.csv"), (36, "testset_w_refs.csv")):
        pairs = [{"mr": question["content"], "ref": answer["content"]} for question, answer in chats[first:]]
        multimodal.write_csv(f"E2E/{name}", pairs[: 4 if first else 32])
    Path("E2E/trainset.csv.gz").write_bytes(gzip.compress(Path("E2E/trainset.csv").read_bytes()))


def _write_for_tasks(rows):
    import transformers as library

    multimodal.write_csv("train.csv", [{"text": row["title"], "label": row["category"]} for row in rows])
    Path("texts.txt").write_text("\n".join(row["title"] for row in rows))
    pairs = [{"sentence1": row["title"], "sentence2": row["category"]} for row in rows[:40]]
    multimodal.write_json_lines("candidates.jsonl", pairs)
    multimodal.write_json_lines("nli.jsonl", [pair | {"gold_label": n % 3} for n, pair in enumerate(pairs)])
    multimodal.write_csv("sts.csv", [pair | {"score": n / 8} for n, pair in enumerate(pairs)])
    image_pairs.write_table("image_pairs.csv", 20)
    for split in ("train", "dev"):
        image_pairs.write_nlvr2("NLVR2", split, 3)
    photos = [(f"shop/photos/{row['photo']}", row["category"]) for row in rows[:40]]
    captions = [{"image": path, "caption": kind} for path, kind in photos]
    questions = [{"image": path, "question": "What is it?", "answer": kind} for path, kind in photos]
    multimodal.write_json_lines("captions.jsonl", captions)
    multimodal.write_json_lines("questions.jsonl", questions)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = writers.tokenizer(None, mask_token="<|stop|>")
    encoder = library.BertModel(library.BertConfig(vocab_size=len(tokenizer), intermediate_size=16, **sizes))
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "intermediate_size": 16}
    sentiment = library.BertForSequenceClassification(library.BertConfig(vocab_size=len(tokenizer), **labels, **sizes))
    multimodal.write_csv("reviews.csv", [{"text": row["title"], "label": "positive"} for row in rows[:4]])
    vision = library.Dinov2Model(library.Dinov2Config(image_size=28, **sizes))
    images = library.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28)
    with quiet_transformers():
        saved = {"encoder": (encoder, tokenizer), "sentiment": (sentiment, tokenizer), "vision": (vision, images)}
        for name, parts in saved.items():
            for part in parts:
                part.save_pretrained(Path("models", name))


def offline(experiment, words):
    """The overrides with which a config downloads nothing, and takes no time."""
    settings = compose(experiment, words).settings
    model, found = settings.model, []
    parts = {"model": model} | {f"model.{key}": model.get(key) or {} for key in ("video_encoder", "image_encoder")}
    if key := next((key for key, part in parts.items() if ".Video" in part.get("_target_", "")), None):
        found += [f"{key}.name=test_resnet", f"{key}.pretrained=false", "dataset.video_processor.size=32"]
    elif "name" in (model.get("image_encoder") or {}):
        kind = "timm" if "Timm" in model["image_encoder"]["_target_"] else "torchvision"
        own = {"timm": ["name=test_resnet", "pretrained=false"], "torchvision": ["name=squeezenet1_1", "weights=null"]}
        found += [f"model.image_encoder.{word}" for word in own[kind]]
    if "name" in (model.get("text_encoder") or {}):
        found += ["model.text_encoder.name=null", f"model.text_encoder.config={{{_BERT}}}"]
    if "name" in (model.get("audio_encoder") or {}):
        found += [
            "model.audio_encoder.name=null",
            f"model.audio_encoder.config={{{_tiny_listener(model['audio_encoder']['name'])}}}",
        ]
    kind = model["_target_"].rpartition(".")[2]
    if model.get("model_class") == "AutoModelForQuestionAnswering":
        found += [f"model.name={Path('models', 'reader').absolute()}"]
    elif kind == "TransformersModel" and any(word.startswith("task=") for word in words):
        is_trained = "sst-2" in model["name"] or "ms-marco" in model["name"]
        tiny = "vision" if "dinov2" in model["name"] else "sentiment" if is_trained else "encoder"
        found += [f"model.name={Path('models', tiny).absolute()}"]
    elif kind in ("VisualBERT", "ViLT", "TransformersModel"):
        extra = {"ViLT": ",patch_size:16", "TransformersModel": ",model_type:bert"}.get(kind, "")
        found += ["model.name=null", f"model.config={{{_BERT}{extra}}}"]
    if kind == "TextEmbedder":
        found += [f"model.name={Path('models', 'encoder').absolute()}"]
    if kind == "MaskedLM":
        found += [f"model.name={Path('models', 'encoder').absolute()}"]
    if kind == "Segmenter":
        found += ["model.name=null", "model.channels=[4,8]", "dataset.size=32"]
    if kind == "TokenClassifier":
        found += [f"model.name={Path('models', 'tagger').absolute()}"]
    if kind == "SpeechRecognizer":
        found += [f"model.name={Path('models', 'whisper').absolute()}", "model.window=null"]
    if kind == "Detector":
        found += [f"model.name={Path('models', 'detector').absolute()}"]
    if kind in ("CausalLM", "Seq2Seq", "ImageToText"):
        found += _tiny_writer(kind, model, settings.dataset)
    found += {"ViLBERT": ["model.size=16", "model.layers=1"], "TopDown": ["model.size=16"]}.get(kind, [])
    if "EasyVQA" in settings.dataset["_target_"]:  # Scoring its 9,673 test questions is what would take long.
        found += ["dataset._target_=framework.data.Annotations", *multimodal.shop("shop")[1:6]]
        own = {key: value for key, value in settings.dataset.items() if key != "_target_"}
        found += [f"dataset.{key}={_inline(value)}" for key, value in own.items()]
    return found + ["dataset.image_processor.size=32"] * ("image_processor" in settings.dataset)


def _tiny_listener(name):
    if "whisper" in name:
        sizes = "d_model:8,encoder_layers:1,decoder_layers:1,encoder_ffn_dim:8,decoder_ffn_dim:8"
        return f"model_type:whisper,{sizes},encoder_attention_heads:1,decoder_attention_heads:1"
    return f"{_BERT},conv_dim:[4,4,4,4,4,4,4],num_conv_pos_embedding_groups:2"


def _tiny_writer(kind, model, dataset):
    tiny = "t5" if kind == "Seq2Seq" else "gpt2" if "gpt2" in str(model["name"]) else "llama"
    tiny = "llava" if kind == "ImageToText" and not model.get("image_encoder") else tiny
    found = ["generation.max_new_tokens=4", *["dataset.image_options=null"] * ("image_options" in dataset)]
    return found + [f"model.name={Path('models', tiny).absolute()}"] * bool(model["name"])


def _inline(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_inline(item)}" for key, item in value.items()) + "}"
    return "[" + ",".join(map(_inline, value)) + "]" if isinstance(value, list) else str(value)
