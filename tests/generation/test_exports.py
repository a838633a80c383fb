"""Exports for transformers and peft give the answers of `predict` from raw input, or are refused."""

import ast
import json
import re
import runpy
import sys
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import framework
from framework.cli import lockstep
from framework.tasks.language.processing import template_text
from tests.support import students, writers
from tests.support.multimodal import write_json_lines
from tests.support.students import ANSWERS, BY_HEART, chats, save, template, train

QUESTION = [{"role": "user", "content": "sky?"}]
AFFIXES = ["dataset.prompt_prefix='Colour {{ of }} \"'", "dataset.prompt_suffix=' Say it.'"]
BERT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def exported(format="transformers", *words, run="run"):
    assert lockstep.main(["export", run, "--format", format, "--to", format, *words]) == 0
    return format


def refusal(capsys, format="transformers"):
    assert lockstep.main(["export", "run", "--format", format, "--to", "refused"]) == 2
    assert not list(Path().glob("*refused*"))
    return capsys.readouterr().err


def printed(capsys, folder, *words):
    capsys.readouterr()
    with mock.patch.object(sys, "argv", ["example.py", *words]):
        runpy.run_path(f"{folder}/example.py", run_name="__main__")
    return capsys.readouterr().out.removesuffix("\n")


def piped(task, folder, **options):
    import transformers

    return transformers.pipeline(task, folder, device="cpu", **options)


def test_the_template_holds_the_system_prompt_the_affixes_the_date_and_the_runs_opening():
    import transformers

    save(template(opening="<think>\n", head="{{ strftime_now('%Y') }}"), initializer_range=0.3)
    train("dataset.system='Be brief.'", *AFFIXES, "dataset.date='1999-02-03'")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported())
    asked = '<|turn|>user\nColour {{ of }} "sky? Say it.<|done|><|turn|>assistant\n'
    own = [{"role": "system", "content": "Sing."}, *QUESTION]
    for messages, system in ((QUESTION, "Be brief."), (own, "Sing.")):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert prompt == f"1999<|turn|>system\n{system}<|done|>{asked}"
    Path("base").rename("first")
    Path("transformers").rename("base")
    again = students.read(system="Be brief.", prompt_prefix="Colour of ")
    assert students.texts(again)[0].count("Colour") == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gptoss", "gemma3", "llama3_2", "deepseek_r1_distill"])
def test_real_templates_give_the_runs_prompt_with_no_argument(family):
    import transformers

    text = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text(encoding="utf-8")
    save(text, sorted(set(re.findall(r"<[|｜/]?[\w▁]+[|｜]?>", text))), initializer_range=0.3)  # noqa: RUF001
    train("dataset.system='Be brief.'", *AFFIXES)
    ours = framework.load_model("run").processors["text"].prompt(QUESTION)["input_ids"].tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported())
    assert tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"] == ours


def test_a_model_of_characters_with_few_positions_continues_a_text():
    Path("play.txt").write_text("to be or not to be, that is it\n" * 20)
    words = ["dataset=text", "dataset.train=play.txt", "model=causal_lm", "objective=language_model", "loggers=null"]
    config = "model.config={n_layer:1,n_head:2,n_embd:16,n_positions:8,initializer_range:0.5}"
    writers.train("run", *words, config, "generation.max_new_tokens=4")
    (row,) = piped("text-generation", exported())("to", return_full_text=False)
    assert row["generated_text"] == framework.load_model("run").predict(text="to")["text"]


def test_marks_inside_an_answer_come_back_from_the_pipeline():
    save(special=["<call>", "</call>"])
    train(*BY_HEART, rows=chats({question: f"<call>{answer}</call>" for question, answer in ANSWERS.items()}))
    (row,) = piped("text-generation", exported())(QUESTION)
    assert row["generated_text"][-1]["content"] == students.written()[0] == "<call>blue</call>"


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "causal_lm"), ("t5", "seq2seq"), ("llava", "image_to_text")])
def test_the_examples_print_what_predict_gives_with_affixes(models, name, kind, capsys):
    students.write(None)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).save("noise.png")
    words = [*writers.on(models / name, "rows.jsonl", kind), *AFFIXES, "model.lora=true", "optimizer.lr=0.02"]
    writers.train("run", *words, "training.max_updates=3")
    given = ({"image": "noise.png"} if name == "llava" else {}) | {"text": "a cat"}
    expected = framework.load_model("run").predict(**given)["text"]
    for format in ("transformers", "peft"):
        assert printed(capsys, exported(format), *given.values()) == expected


def test_adapters_on_a_base_of_half_precision_are_merged_into_the_original_weights():
    save(initializer_range=0.3)
    train("model.dtype=bfloat16", "model.lora={target_modules:[q_proj]}", "optimizer.lr=1e-4", "training.max_updates=2")
    base, merged = load_file("base/model.safetensors"), load_file(f"{exported()}/model.safetensors")
    adapters = load_file("run/model/model.safetensors")
    for name, weight in base.items():
        down, up = (adapters.get(f"network.{name[:-7]}.lora_{side}.default.weight") for side in "AB")
        expected = weight if up is None else weight + up.float() @ down.float()
        assert torch.equal(expected, weight) == ("q_proj" not in name)
        torch.testing.assert_close(merged[name], expected, atol=1e-7, rtol=0)


def test_an_export_that_would_answer_otherwise_is_refused(capsys):
    save(initializer_range=0.3)
    train("dataset.system=Sing.", "model.lora=true", "optimizer.lr=0.01", "training.max_updates=2")
    with mock.patch.object(template_text, "with_frame", lambda text, *_: text):
        assert "its prompt is '<|turn|>user" in refusal(capsys)
    with mock.patch("peft.LoraModel.merge_and_unload", lambda self: self.unload()):
        assert "its logits differ by" in refusal(capsys)


def test_a_mixture_whose_tasks_differ_in_their_prompts_is_exported_for_one(capsys):
    import transformers

    save()
    students.write(None)
    parts = [f"{task}:{{_target_:framework.data.Chat,train:rows.jsonl,val:rows.jsonl,system:{task}}}" for task in "ab"]
    words = ["dataset=mixture", f"dataset.datasets={{{','.join(parts)}}}", "objective=language_model", "loggers=null"]
    writers.train("run", *words, "model=causal_lm", f"model.name={Path('base').absolute()}")
    assert "Name one of a, b with --task" in refusal(capsys)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported("transformers", "--task=b"))
    assert tokenizer.apply_chat_template(QUESTION, tokenize=False).startswith("<|turn|>system\nb<|done|>")


def train_classifier(rows, *words):
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue", "big", "small"]
    transformers.BertTokenizer(vocab={own: n for n, own in enumerate(vocabulary)}).save_pretrained("base")
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=9, max_position_embeddings=32, initializer_range=0.3, **BERT)
    transformers.BertModel(config).save_pretrained("base")
    write_json_lines("rows.jsonl", rows)
    data = ["dataset=annotations", "dataset.train=rows.jsonl", "dataset.val=rows.jsonl", "loggers=null"]
    model = ["model=transformers", f"model.name={Path('base').absolute()}"] * ("model=text_only" not in words)
    writers.train("run", *data, *model, *words)
    return framework.load_model("run")


def by_label(rows):
    return {row["label"]: row["score"] for row in rows}


def test_several_labels_get_a_probability_each_by_name_in_both_formats(capsys):
    rows = [{"text": text, "labels": text.split()} for text in ("red big", "red small", "blue big", "blue small")]
    model, text = train_classifier(rows, "objective=multi_label", "model.lora=true"), "red big small " * 20
    chances = torch.tensor(model.predict(text=text)["scores"]).sigmoid().tolist()
    expected = pytest.approx(dict(zip(model.info["classes"], chances, strict=True)), abs=1e-4)
    assert by_label(piped("text-classification", exported())(text, top_k=None, truncation=True)) == expected
    assert by_label(ast.literal_eval(printed(capsys, exported("peft"), text))) == expected
    assert list(json.loads(Path("peft/base_config/config.json").read_text())["label2id"]) == model.info["classes"]


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["model=text_only", "model/text_encoder=bag_of_words"]], ids=["bert", "words"])
def test_a_pair_of_texts_is_exported_as_a_pair(words, capsys):
    pairs = [("red", "big"), ("blue big", "small"), ("red", "small red")]
    rows = [{"text": text, "text_pair": other, "label": other} for text, other in pairs]
    model = train_classifier(rows, *words)
    expected = model.predict(text="blue big", text_pair="small")
    answer = json.loads(printed(capsys, exported("onnx"), *pairs[1]))
    assert answer["scores"] == pytest.approx(expected["scores"], abs=1e-5)
    if not words:
        best, *_ = ast.literal_eval(printed(capsys, exported(), *pairs[1]))
        assert best == {"label": expected["label"], "score": pytest.approx(expected["confidence"], abs=1e-5)}


def test_a_regression_on_a_vocabulary_of_words_gives_its_number():
    rows = [{"text": text, "label": number + 0.5} for number, text in enumerate(["Café, red", "the card's", "big"])]
    config = json.dumps({"model_type": "bert", "initializer_range": 0.3, **BERT}).replace('"', "")
    words = ["objective=regression", "losses.regression.scale=false", "model.name=null", f"model.config={config}"]
    model, text = train_classifier(rows, *words), "CAFÉ, the card's unknown big"
    (row,) = piped("text-classification", exported())(text)
    assert row["score"] == pytest.approx(model.predict(text=text)["prediction"], abs=1e-5)


def test_an_image_classifier_is_exported_with_its_steps_or_refused(capsys):
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.3, **BERT)
    transformers.ViTModel(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.2, 0.5, 0.7]).save_pretrained("vit")
    for number in range(2):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (20, 30, 3), np.uint8)).save(f"{number}.png")
    rows = [{"image": "0.png", "label": "plum"}, {"image": "1.png", "label": "apple"}]
    words = [f"model.name={Path('vit').absolute()}", "model.model_class=AutoModelForImageClassification"]
    expected = train_classifier(rows, *words).predict(image="0.png")
    (best, _) = piped("image-classification", exported())("0.png")
    assert (best["label"], best["score"]) == (expected["label"], pytest.approx(expected["confidence"], abs=1e-4))
    Path("run").rename("first")
    train_classifier(rows, *words, "dataset.image_processor.eval=[{Pad:{padding:2}},{Resize:{size:[16,16]}}]")
    assert "transformers only resizes and crops" in refusal(capsys)
