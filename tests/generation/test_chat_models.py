"""Dated templates, reasoning, tools, stop tokens and translators."""

import io
import json
import re
from importlib.metadata import distribution
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

import framework
from tests.support import students, writers
from tests.support.multimodal import prepared, write_json_lines
from tests.support.students import ANSWERS, BY_HEART, chats, read, save, template, texts, train, written

EMPTY = "<think>\n\n</think>\n\n"
HYBRID = template(
    "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{{ m.content }}",
    "{% if enable_thinking is false %}" + EMPTY + "{% endif %}",
)
CALLING = template(
    "{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}",
    head="{{ tools | tojson if tools }}",
)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Asks", "parameters": PARAMETERS}}]
QUESTION, ANSWER = chats()[0]
RESULT = {"role": "tool", "content": "sunny", "name": "weather", "tool_call_id": "abcdefghi"}


def call(arguments, name="weather"):
    calls = [{"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def prompt_of(builder, row=0):
    return builder.processor.format.tokenizer.decode(builder.load("train").prompts[row]["input_ids"])


def test_a_template_is_given_the_configs_date_and_not_the_clocks():
    save(template(head="{{ strftime_now('%d %b %Y, %-d') if strftime_now is defined }}."))
    assert texts(read())[0].startswith("01 Jan 2026, 1.")
    assert prompt_of(read(date="2031-11-05")).startswith("05 Nov 2031, 5.")
    with pytest.raises(ValueError, match="date should be a day"):
        read(date="tomorrow")


@pytest.mark.parametrize(
    "own", [template(opening="<think>\n"), HYBRID, template("<final>{{ m.content }}")], ids=["opens", "empty", "short"]
)
def test_a_prompt_ends_where_the_answer_begins_in_training(own):
    save(own)
    builder = read()
    assert texts(builder)[0] == prompt_of(builder) + "blue<|done|>"


def test_each_row_is_trained_in_the_mode_that_fits_it():
    save(HYBRID)
    rows = [*chats(reasoning_content="hm")[:3], chats()[3]]
    builder = read(rows)
    assert [texts(builder, row)[1] for row in (0, 3)] == ["<think>\nhm\n</think>\n\nblue<|done|>", "white<|done|>"]
    assert prompt_of(builder).endswith("assistant\n")
    assert texts(read(rows, reasoning="drop"))[1] == "blue<|done|>"
    assert texts(read(rows, reasoning="template"), 3)[1] == f"{EMPTY}white<|done|>"
    assert texts(read(template_options={"enable_thinking": True}))[1] == f"{EMPTY}blue<|done|>"
    with pytest.raises(framework.ConfigError, match="has no variable 'thinking_budget'"):
        read(template_options={"thinking_budget": 3})


def test_reasoning_under_the_key_thinking_gives_transformers_loss():
    model, tokenizer = save(template("({{ m.thinking }}) {{ m.content }}"), initializer_range=0.3)
    rows = chats(thinking="ponder")
    assert train(rows=rows)["val"]["loss"] == pytest.approx(students.loss(model, tokenizer, rows).item(), abs=1e-4)


def test_reasoning_that_a_template_would_strip_is_learnt_and_comes_back_apart():
    save(template("{{ m.content.split('</think>')[-1] }}", "<think>\n"), ["<think>", "</think>", "<b>"])
    marked = {question: f"<b>{answer}" for question, answer in ANSWERS.items()}
    rows = chats({question: f"<think>\nhm\n</think>\n\n{answer}" for question, answer in marked.items()})
    assert train(*BY_HEART, "metrics=exact_match", rows=rows)["val"]["exact_match"] == 1
    (row, *_) = writers.predictions("run")
    assert (row["text"], row["reasoning"], row["references"]) == ("<b>blue", "hm", ["<b>blue"])
    assert framework.load_model("run").predict(text="sky?") == {"text": "<b>blue", "reasoning": "hm"}


def test_an_answer_that_the_next_role_ends_is_scored_with_that_mark():
    own = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    own += "{{ '<|assistant|>' if add_generation_prompt }}"
    save(own, ["<|user|>", "<|assistant|>"], eos_token_id=[256, 257])
    builder = read([[*chats()[0], *chats()[1]]])
    assert texts(builder)[1] == "\nblue<|user|>\ngreen<|user|>"
    assert builder.processor.stop_ids == [256, 257]


def test_tool_calls_of_every_layout_are_rendered_as_transformers_does():
    _, tokenizer = save(CALLING, ["<call>", "</call>"])
    turns = [QUESTION, call({"city": "Rome"}), RESULT, ANSWER]
    text = json.dumps(turns[1]["tool_calls"][0]["function"])
    as_openai = [QUESTION, call('{"city": "Rome"}') | {"content": None}, RESULT, ANSWER]
    roles = {"human": "sky?", "function_call": text, "observation": "sunny", "gpt": "blue"}
    rows = [
        {"messages": turns, "tools": TOOLS},
        {"messages": as_openai, "functions": [TOOLS[0]["function"]]},
        {"conversations": [{"from": role, "value": own} for role, own in roles.items()], "tools": json.dumps(TOOLS)},
    ]
    expected = (
        tokenizer.apply_chat_template(turns, tools=TOOLS, tokenize=False),
        f"<call>{text}</call><|done|>blue<|done|>",
    )
    builder = read(rows)
    assert [texts(builder, row) for row in range(3)] == [expected] * 3
    other = {"messages": [QUESTION, call({"day": 3}, "date"), RESULT, ANSWER], "tools": TOOLS}
    pd.DataFrame([rows[0], other]).to_parquet("rows.parquet")
    assert texts(read(file="rows.parquet")) == expected


def test_a_last_turn_that_calls_a_tool_is_the_reference_and_predict_takes_tools():
    from framework.tasks.language.prompts import prompt_batch

    save(CALLING, ["<call>", "</call>"])
    builder = read([{"messages": [QUESTION, call({"city": "Rome"})], "tools": TOOLS}])
    item = builder.load("train").prompts[0]
    assert item["references"] == ['<call>{"name": "weather", "arguments": {"city": "Rome"}}</call>']
    for sample in ({"text": "sky?"}, {"messages": [QUESTION]}):
        assert torch.equal(
            prompt_batch([sample | {"tools": TOOLS}], builder.processor)["input_ids"][0], item["input_ids"]
        )


def test_a_rows_own_variables_reach_the_template():
    save(template(head="{{ persona }}:"))
    assert texts(read([{"messages": chats()[0], "chat_template_kwargs": {"persona": "poet"}}]))[0].startswith("poet:")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chats()[0], "tools": TOOLS}, "it leaves out its tools"),
        ([QUESTION, call({}), RESULT, ANSWER], "leaves out a tool call of turn 2"),
        ([{"role": "system", "content": "Be brief."}, QUESTION, ANSWER], "leaves out the text of turn 1, the system's"),
        ([QUESTION, call("{not json")], "arguments of its call of weather are no JSON object"),
        ([QUESTION, ANSWER | {"content": "blue<|done|>!"}], r"an answer holds <\|done\|>"),
        ({"prompt": "sky?", "completion": "Go away.", "label": False}, "dataset.columns.label=label"),
    ],
)
def test_a_row_of_which_something_would_be_lost_is_refused(row, message):
    save(template().replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(framework.DataError, match=message):
        read([row])


def test_answers_that_are_labelled_as_bad_are_left_out_or_the_label_ignored():
    save()
    rows = [{"prompt": "sky?", "completion": own, "label": own == "blue"} for own in ("Go away.", "blue")]
    builder = read(rows, columns={"label": "label"})
    assert (len(builder.load("train")), texts(builder)[1]) == (1, "blue<|done|>")
    assert len(read(rows, columns={"label": None}).load("train")) == 2


def test_the_share_of_cut_rows_is_reported_and_a_large_one_refused_unless_the_length_is_set():
    save(max_position_embeddings=32)
    rows = chats(ANSWERS | {"sky?": "blue" * 9, "coal?": "black" * 9})
    with pytest.raises(framework.ConfigError, match=r"dataset\.max_length: is not set, and 50% of the train"):
        train(rows=rows)
    train("dataset.max_length=32", rows=rows, folder="set")
    assert json.loads(Path("set/result.json").read_text())["train"]["cut_share"] == 0.5


def test_the_room_for_a_text_follows_the_answers_and_is_part_of_the_run():
    save()
    for folder, answer, room in (("short", "blue", 128), ("long", "blue" * 50, 256)):
        train("generation.max_new_tokens=auto", rows=chats(dict.fromkeys(ANSWERS, answer)), folder=folder)
        assert f"max_new_tokens: {room}\n" in Path(folder, "config.yaml").read_text()
    model = framework.load_model("long")
    assert len(model.predict(text="sky?", generation={"min_new_tokens": 256})["text"]) > 128


def test_a_vision_model_gets_the_bos_that_its_processor_adds(models):
    import tokenizers
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(models / "llava")
    processor.tokenizer.bos_token = "<|end|>"
    marks = tokenizers.processors.TemplateProcessing(single="<|end|> $A", special_tokens=[("<|end|>", 1)])
    processor.tokenizer.backend_tokenizer.post_processor = marks
    processor.save_pretrained("base")
    transformers.AutoConfig.from_pretrained(models / "llava").save_pretrained("base")
    Image.new("RGB", (20, 20), "red").save("red.png")
    write_json_lines("rows.jsonl", [{"messages": chats()[0], "images": own} for own in (["red.png"], [])])
    needs = framework.models.ImageToText.data_needs("base")
    rows = prepared(framework.data.Chat, train="rows.jsonl", val_fraction=0, test_fraction=0, model_needs=needs)
    for row, images in enumerate([[{"type": "image", "path": "red.png"}], []]):
        asked = [{"role": "user", "content": [*images, {"type": "text", "text": "sky?"}]}]
        (theirs,) = processor.apply_chat_template(asked, add_generation_prompt=True, tokenize=True)
        assert theirs[0] == 1
        assert rows.load("train").prompts[row]["input_ids"].tolist() == list(theirs)
        assert rows.load("train")[row]["input_ids"].tolist()[: len(theirs)] == list(theirs)


def test_the_image_processors_keys_need_no_target():
    save()
    Image.new("RGB", (40, 40), "red").save("red.png")
    write_json_lines("rows.jsonl", [{"image": "red.png", "caption": "red"}])
    needs = framework.models.ImageToText.data_needs("base", image_encoder=True)
    builder = prepared(framework.data.Chat, train="rows.jsonl", model_needs=needs, image_processor={"size": 24})
    assert builder.load("train")[0]["vision"]["image"].shape == (1, 3, 24, 24)
    with pytest.raises(framework.ConfigError, match=r"dataset\.image_processor\.sise.*'size'"):
        prepared(framework.data.Chat, train="rows.jsonl", model_needs=needs, image_processor={"sise": 24})


def test_tokens_that_the_model_has_no_vectors_for_are_refused_with_the_remedy():
    _, tokenizer = save()
    tokenizer.add_tokens(["<sku>"])
    tokenizer.save_pretrained("base")
    with pytest.raises(framework.ConfigError, match=rf"resize_token_embeddings\({len(tokenizer)}\)"):
        train()


PIECES = {own: n for n, own in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz?"])}


def save_translator(tokenizer, kind, languages=(), **config):
    """Return the model, its tokenizer, and transformers' loss."""
    import transformers

    tokenizer.save_pretrained("base")
    tokenizer = type(tokenizer).from_pretrained("base", **dict(zip(("src_lang", "tgt_lang"), languages, strict=False)))
    config |= {"d_model": 16, "dropout": 0.0, "init_std": 0.2, "vocab_size": len(tokenizer)}
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": 1, f"{side}_ffn_dim": 16, f"{side}_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()
    model.save_pretrained("base")
    batch = tokenizer(list(ANSWERS), text_target=list(ANSWERS.values()), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return model, tokenizer, model(**batch).loss.item()


def translated(model, tokenizer, **options):
    rows = (model.generate(**tokenizer(own, return_tensors="pt"), max_new_tokens=4, **options)[0] for own in ANSWERS)
    return [tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]


@pytest.mark.parametrize("kind", ["m2m_100", "mbart"])
def test_a_translator_between_many_languages_asks_for_them_and_writes_in_the_target(kind):
    import transformers

    if kind == "mbart":
        tokenizer = transformers.MBartTokenizer(vocab=[(piece, -1.0) for piece in PIECES])
        codes, setting = ("de_DE", "fr_XX"), "decoder_start_token_id"
    else:
        tokenizer = transformers.NllbTokenizer(vocab=PIECES, merges=[])
        codes, setting = ("deu_Latn", "fra_Latn"), "forced_bos_token_id"
    _, tokenizer, loss = save_translator(tokenizer, kind, codes)
    with pytest.raises(framework.ConfigError, match=r"dataset\.source_language and dataset\.target_language"):
        train(kind="seq2seq", folder="none")
    with pytest.raises(framework.ConfigError, match="has no language 'fr'"):
        train(f"dataset.source_language={codes[0]}", "dataset.target_language=fr", kind="seq2seq", folder="wrong")
    result = train(f"dataset.source_language={codes[0]}", f"dataset.target_language={codes[1]}", kind="seq2seq")
    assert result["val"]["loss"] == pytest.approx(loss, abs=1e-4)
    saved = framework.load_model("run")
    assert getattr(saved.module.network.generation_config, setting) == tokenizer.convert_tokens_to_ids(codes[1])


@pytest.mark.filterwarnings("ignore:Recommended")
def test_a_marian_translator_gives_transformers_loss_and_texts():
    import sentencepiece
    import transformers
    from starlette.testclient import TestClient

    from framework.inference.server.app import create_app
    from framework.inference.server.limits import Limits

    pieces, lines = io.BytesIO(), iter([*ANSWERS, *ANSWERS.values()])
    options = {"model_type": "char", "vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=pieces, **options)
    Path("pieces.spm").write_bytes(pieces.getvalue())
    Path("words.json").write_text(json.dumps(PIECES))
    marks = {"pad_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": 2}
    tokenizer = transformers.MarianTokenizer("pieces.spm", "pieces.spm", "words.json")
    model, tokenizer, loss = save_translator(tokenizer, "marian", **marks)
    assert train("generation.max_new_tokens=4", kind="seq2seq")["val"]["loss"] == pytest.approx(loss, abs=1e-4)
    assert written() == translated(model, tokenizer)
    with TestClient(create_app(framework.load_model("run"), 4, Limits(), {})) as client:
        assert [
            row["text"] for row in client.post("/predict", json=[{"text": own} for own in ANSWERS]).json()
        ] == written()
    rows = chats(dict.fromkeys(ANSWERS, "蓝色"))
    with pytest.raises(framework.ConfigError, match=r"allow_unknown_tokens: is not set, and 100%"):
        train(rows=rows, kind="seq2seq", folder="unknown")


# The stop tokens that each family's generation_config.json lists beside the template's end of an answer.
FAMILIES = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_coder", "llama3_2"), ()),
    **dict.fromkeys(("nemotron_3_nano", "lfm2_2_5", "mistral_large_4"), ()),
    **{"gptoss": ["<|call|>"], "glm4moe": ["<|observation|>"], "gemma4_v10": ["<|tool_response>"]},
    **dict.fromkeys(("deepseek_r1_distill", "gemma3", "mistral", "olmo3_think", "phi4")),  # They take no tools.
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_scored_prompted_and_given_back_under_real_templates(family):
    """TRL ships the templates of today's models."""
    text = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text(encoding="utf-8")
    marks = sorted(set(re.findall(r"<[|｜/]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]", text)))  # noqa: RUF001
    stops = students.tokenizer(text, marks).convert_tokens_to_ids(["</s>", *(FAMILIES[family] or ())])
    _, tokenizer = save(text, marks, eos_token_id=stops)
    cases = [
        ({"messages": [*chats()[1], QUESTION, ANSWER]}, {"text": "blue"}),
        ({"messages": [QUESTION, ANSWER | {"thinking": "ponder"}]}, {"text": "blue", "reasoning": "ponder"}),
    ]
    if FAMILIES[family] is not None:
        cases.append(
            ({"messages": [QUESTION, call({"city": "Rome"}), RESULT, ANSWER], "tools": TOOLS}, {"text": "blue"})
        )
    for row, expected in cases:
        builder = read([row])
        (whole, scored), prompt, processor = texts(builder), prompt_of(builder), builder.processor
        assert whole.startswith(prompt)
        *rest, end = tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False)
        assert end in processor.stop_ids
        assert processor.answer_in(processor.decode(rest)) == expected
        for word in ("sky?", "grass?", "sunny", "Where", "green", "blue", "ponder", "Rome"):
            is_the_assistants = word in ("green", "blue", "ponder", "Rome") and word in json.dumps(row)
            assert (word in scored) == is_the_assistants, word
        if "reasoning" not in expected:
            options = {"tools": row.get("tools"), "enable_thinking": False, "tokenize": False}
            theirs = tokenizer.apply_chat_template(row["messages"], **options)
            undated = [re.sub(r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}", "", own) for own in (theirs, whole)]
            assert undated[0].rstrip() == undated[1].removesuffix("<|user|>")
