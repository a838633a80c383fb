"""Generated texts: beside `generate` on each row alone, in files, in metrics, and from a saved model."""

import json
import shutil
from collections import Counter

import pytest
import torch

import framework
from framework.cli import lockstep
from tests.support import runs, writers
from tests.support.multimodal import COLOURS, CONV, write_coco, write_json_lines
from tests.support.writers import SGD, WRITES, conversations, on, predictions, train, write_chats

STILL = [*SGD, "optimizer.lr=0"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_batched_texts_are_those_of_each_row_alone(models, name):
    chats = write_chats("rows.jsonl", conversations(7, turns=2 if name == "llama" else 1))
    train("run", *on(models / name, "rows.jsonl", "seq2seq" if name == "t5" else "causal_lm"), *STILL)
    model, tokenizer = writers.load(models / name)
    saved, ends = framework.load_model("run"), [1, 3] if name == "llama" else [1]
    for options in ({}, {"num_beams": 3, "length_penalty": 0.5}, {"repetition_penalty": 1.5, "min_new_tokens": 4}):
        expected = [writers.text_alone(model, tokenizer, messages[:-1], ends, **options) for messages in chats]
        rows = predictions("run", *(f"generation.{key}={value}" for key, value in options.items()))
        assert [row["text"] for row in rows] == expected
        samples = [{"messages": messages[:-1]} for messages in chats]
        assert [row["text"] for row in saved.predict_batch(samples, generation=options)] == expected


def test_a_sampled_text_depends_on_its_prompt_and_the_seed_alone(models):
    chats = write_chats("rows.jsonl", conversations(6))
    train("run", *on(models / "llama", "rows.jsonl"), *STILL, "generation.do_sample=true", "generation.top_p=0.95")
    texts = [row["text"] for row in predictions("run")]
    assert texts == [row["text"] for row in predictions("run", "training.micro_batch_size=1")]
    assert not set(texts) & {row["text"] for row in predictions("run", "generation.seed=1")}
    model, state = framework.load_model("run"), torch.get_rng_state()
    assert [model.predict(text=messages[0]["content"])["text"] for messages in chats] == texts
    assert torch.equal(state, torch.get_rng_state())


def test_draws_follow_the_models_distribution(models):
    write_chats("rows.jsonl", conversations(2))
    train("run", *on(models / "gpt2", "rows.jsonl"), *STILL)
    saved, (model, tokenizer) = framework.load_model("run"), writers.load(models / "gpt2")
    scores, best = (model(**tokenizer("a cat", return_tensors="pt")).logits[0, -1].detach() / 0.5).topk(3)
    batch = saved.processors["text"].collate(
        [saved.processors["text"].prompt([{"role": "user", "content": "a cat"}])] * 2000
    )
    settings = saved.generation | {
        "do_sample": True,
        "temperature": 0.5,
        "top_k": 3,
        "max_new_tokens": 1,
        "synced": False,
    }
    drawn = Counter(
        own[0] for own in saved.module(batch | {"noise_key": range(2000), "generation": settings})["tokens"]
    )
    assert [drawn[token] / 2000 for token in best.tolist()] == pytest.approx(scores.softmax(0).tolist(), abs=0.04)


def test_rows_with_one_prompt_are_one_sample_with_several_references(models, capsys):
    pairs = [("cat", "a mat"), ("dog", "far"), ("cat", "the mat"), ("on", "fast"), ("dog", "far")]
    write_json_lines(
        "rows.jsonl", [{"id": f"r{n}", "prompt": one, "completion": two} for n, (one, two) in enumerate(pairs)]
    )
    words = [*on(models / "gpt2", "rows.jsonl"), "optimizer.lr=1e-2", "training.max_updates=40"]
    words += ["training.evaluation_interval=20", "loggers.tensorboard._target_=framework.training.TensorBoard"]
    scored = train("run", *words, "metrics=[bleu,rouge,cider,exact_match]")["val"]
    assert (scored["num_samples"], scored["exact_match"], scored["rouge/1"]) == (3, 1, 1)
    plain = framework.train(
        "run/config.yaml", ["run_type=val", *(f"metrics.{n}=null" for n in ("bleu", "rouge", "cider", "exact_match"))]
    )
    assert (plain["val"]["num_samples"], plain["val"]["loss"]) == (5, scored["loss"])
    assert framework.train("run/config.yaml", ["run_type=val", "generation.val_prompts=2"])["val"]["num_samples"] == 2
    rows = predictions("run")
    assert [(row["id"], row["references"]) for row in rows] == [
        ("r0", ["a mat", "the mat"]),
        ("r1", ["far"] * 2),
        ("r3", ["fast"]),
    ]
    write_json_lines("new.jsonl", [{"id": number, "prompt": "dog"} for number in (7, 8)])
    assert [(row["id"], row["text"]) for row in predictions("run", "dataset.val=new.jsonl")] == [(7, "far"), (8, "far")]
    cut = framework.train("run/config.yaml", ["run_type=val", "generation.max_new_tokens=1", "generation.examples=0"])
    assert (cut["val"]["unfinished_share"], "unfinished_share" in scored) == (1, False)
    assert "3 of 3 texts of val were cut off at generation.max_new_tokens" in capsys.readouterr().err

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("run/tensorboard", {"tensors": 0}).Reload().Tensors("texts/val/2/text_summary")
    assert [event.step for event in events] == [20, 40]
    assert "**Prompt**\n\n    dog\n\n**Text**\n\n    far" in events[-1].tensor_proto.string_val[0].decode()


def test_a_text_goes_on_past_the_models_positions(tmp_path, capsys):
    (tmp_path / "input.txt").write_text("one two three\n" * 200)
    words = [
        "dataset=text",
        "dataset.train=input.txt",
        "dataset.max_length=15",
        "model=causal_lm",
        "objective=language_model",
        "loggers=null",
    ]
    words += ["model.config={n_embd:32,n_layer:1,n_head:2,n_positions:16}", "optimizer.lr=1e-2"]
    train("run", *words, "training.max_updates=120", "training.evaluation_interval=200")
    shutil.move("run/model", "copy")
    assert lockstep.main(["infer", "copy", "--text", "one t", "generation.max_new_tokens=37"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {"text": "wo three\n" + "one two three\n" * 2}
    assert lockstep.main(["infer", "copy", "--text", "one", "generation.beams=2"]) == 2
    assert "Did you mean 'num_beams'" in capsys.readouterr().err


def test_an_image_encoder_joined_to_a_causal_model_learns_captions(models):
    write_coco("coco", images=16)
    data = [
        "dataset.root=coco",
        *(f"dataset.{own}=annotations/captions_{name}2017.json" for own, name in (("train",) * 2, ("val",) * 2)),
    ]
    data += ["dataset.image_processor={_target_:framework.data.ImageProcessor,size:16}", "metrics=[cider,exact_match]"]
    model = ["model=image_to_text", *CONV, f"model.name={models / 'gpt2'}", "model.image_tokens=4"]
    length = ["training.max_updates=70", "training.evaluation_interval=100", "optimizer.lr=5e-3"]
    scored = train("run", *WRITES, *data, *model, *length, "generation.max_new_tokens=16")["val"]
    assert (scored["num_samples"], scored["exact_match"]) == (len(COLOURS), 1)
    saved = framework.load_model("run")
    assert "red" in saved.predict(image="coco/val2017/000000002001.jpg")["text"]
    with pytest.raises(framework.ConfigError, match="more than the model's 128 positions"):
        saved.predict(image="coco/val2017/000000002001.jpg", generation={"max_new_tokens": 126})


def test_a_mixture_of_chats_scores_each_task(models):
    words = [*WRITES, "dataset=mixture", "model=causal_lm", f"model.name={models / 'llama'}", "metrics=rouge"]
    for seed, task in enumerate("ab"):
        write_chats(f"{task}.jsonl", conversations(3 + seed, seed=seed))
        words.append(f"dataset.datasets.{task}={{_target_:framework.data.Chat,train:{task}.jsonl,val:{task}.jsonl}}")
    assert {"rouge/a/L", "rouge/b/L", "perplexity/a"} <= train("run", *words)["val"].keys()
    rows = predictions("run")
    assert Counter(row["task"] for row in rows) == {"a": 3, "b": 4}
    assert framework.load_model("run").predict(rows[0]["task"], text=rows[0]["prompt"])["text"] == rows[0]["text"]
    assert runs.status("run")["state"] == "finished"


def test_a_prediction_answers_the_last_question_and_refuses_one_that_is_too_long(models):
    chats = write_chats("rows.jsonl", conversations(2, turns=2))
    train("run", *on(models / "llama", "rows.jsonl"))
    waiting = [*chats[1][:-1], {"role": "assistant", "content": ""}]
    write_chats("new.jsonl", [waiting, waiting[:-1]])
    first, second = predictions("run", "dataset.val=new.jsonl")
    assert first | {"id": 1} == second
    assert (first["prompt"], first["references"]) == (waiting[-2]["content"], [])
    write_chats("long.jsonl", [waiting, [{"role": "user", "content": "xq " * 200}]])
    with pytest.raises(framework.DataError, match=r"long\.jsonl:2: it fills all 256 positions"):
        predictions("run", "dataset.val=long.jsonl")
    with pytest.raises(framework.DataError, match="the model has room for 250"):
        framework.load_model("run").predict(text="xq " * 200)


def test_an_encoder_cuts_a_prompt_only_where_the_run_chose_its_length(models):
    write_chats("rows.jsonl", conversations(2))
    write_chats("long.jsonl", [[{"role": "user", "content": "xq " * 800}]])
    train("open", *on(models / "t5", "rows.jsonl", "seq2seq"))
    with pytest.raises(framework.DataError, match="more than the 2,048 tokens that the model reads"):
        framework.load_model("open").predict(text="xq " * 800)
    with pytest.raises(framework.ConfigError, match=r"max_length: is not set, and 100%"):
        predictions("open", "dataset.val=long.jsonl")
    train("set", *on(models / "t5", "rows.jsonl", "seq2seq"), "dataset.max_length=20")
    (row,) = predictions("set", "dataset.val=long.jsonl")
    assert framework.load_model("set").predict(text="xq " * 30)["text"] == row["text"]


def test_infer_takes_several_images(models, tmp_path, capsys):
    writers.write_pictures(tmp_path)
    train("run", *on(models / "llava", "pictures.jsonl", "image_to_text"), *STILL)
    assert lockstep.main(["infer", "run", "--image=0-0.png", "--image=1-0.png", "--text=a"]) == 0
    model, shown = framework.load_model("run"), json.loads(capsys.readouterr().out.splitlines()[-1])
    assert shown == model.predict(images=["0-0.png", "1-0.png"], text="a") != model.predict(image="1-0.png", text="a")
    assert lockstep.main(["infer", "run", "--text=a", "--text=b"]) == 2
