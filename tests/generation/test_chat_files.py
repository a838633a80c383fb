"""Conversations and plain text, as people's tools write them."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

import framework
from framework.cli import lockstep
from framework.tasks.language.data import text
from tests.support import writers
from tests.support.multimodal import contents, prepared, write_csv, write_json_lines
from tests.support.writers import conversations, on, write_chats

PAIRS = [("the cat\n\nsat", "a mat"), ("café, far", 'and "fast"')]
TURNS = [[{"role": "user", "content": one}, {"role": "assistant", "content": two}] for one, two in PAIRS]
LAYOUTS = {
    "sharegpt": [
        {"Conversations": [{"from": "Human", "value": one}, {"from": "gpt", "value": two}]} for one, two in PAIRS
    ],
    "alpaca": [
        {"instruction": "the cat", "input": "sat", "output": "a mat"},
        {"instruction": PAIRS[1][0], "input": "", "output": PAIRS[1][1]},
    ],
    "pairs": [{"prompt": one, "completion": two} for one, two in PAIRS],
    "questions": [{"Question": one, "Answer": two} for one, two in PAIRS],
    "lists": [{"prompt": turns[:1], "completion": turns[1:]} for turns in TURNS],
    "parts": [
        {"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]} for turns in TURNS
    ],
    "unanswered end": [{"messages": [*turns, {"role": "user", "content": "and?"}]} for turns in TURNS],
}


def read(models, file, name="llama", **arguments):
    kind = framework.models.ImageToText if name == "llava" else framework.models.CausalLM
    arguments = {"val_fraction": 0, "test_fraction": 0, "model_needs": kind.data_needs(str(models / name))} | arguments
    return prepared(framework.data.Chat, train=str(file), **arguments)


def tokens(builder):
    return [(item["input_ids"], item["targets"]) for item in contents(builder)["train"]]


def scored_texts(builder):
    return [
        dict(builder.sample_as_text(builder.collate([item])))["text"]
        for item in map(builder.load("train").__getitem__, range(len(builder.load("train"))))
    ]


def test_every_layout_and_file_gives_the_same_tokens(models):
    expected = [writers.labelled(writers.tokenizer(), turns) for turns in TURNS]
    expected = [(ids[:-2], labels[1:-1]) for ids, labels in expected]  # The line break after the end mark is dropped.
    for name, rows in LAYOUTS.items():
        write_json_lines(f"{name}.jsonl", rows)
    messages = [{"messages": turns} for turns in TURNS]
    Path("list.json").write_text(json.dumps(messages, indent=2), encoding="utf-8-sig", newline="\r\n")
    Path("packed.jsonl.gz").write_bytes(gzip.compress("\n\n".join(map(json.dumps, messages)).encode()))
    write_csv("semicolons.csv", LAYOUTS["pairs"], delimiter=";")
    write_csv("cells.csv", [{"messages": json.dumps(turns)} for turns in TURNS])
    pd.DataFrame(LAYOUTS["lists"]).to_csv("turns.csv")
    pd.DataFrame(messages).to_csv("pandas.csv")
    pd.DataFrame(messages).to_parquet("table.parquet")
    pd.read_parquet("table.parquet").to_csv("numpy.csv", index=False)
    for file in [path for path in Path().iterdir() if path.is_file()]:
        assert tokens(read(models, file)) == expected, file


def test_only_answers_and_their_end_marks_are_scored(models):
    system, (one, two), (three, four) = {"role": "system", "content": "far"}, *TURNS
    write_chats(
        "rows.jsonl", [[one, two, three, four], [system, one, two | {"weight": 0}, three, one | {"role": "assistant"}]]
    )
    assert scored_texts(read(models, "rows.jsonl", system="dog", prompt_suffix="?")) == [
        r"<|start|>system\ndog<|stop|>\n<|start|>user\nthe cat\n\nsat?<|stop|>\n<|start|>assistant\n⟦a mat<|stop|>⟧"
        r'\n<|start|>user\ncafé, far?<|stop|>\n<|start|>assistant\n⟦and "fast"<|stop|>⟧',
        r"<|start|>system\nfar<|stop|>\n<|start|>user\nthe cat\n\nsat?<|stop|>\n<|start|>assistant\na mat<|stop|>"
        r"\n<|start|>user\ncafé, far?<|stop|>\n<|start|>assistant\n⟦the cat\n\nsat<|stop|>⟧",
    ]


_EACH = "{% for m in messages %}"
TEMPLATES = {
    "transcript": r"User: a\nAssistant:⟦ cat<|end|>⟧\nUser: cat\nAssistant:⟦ a<|end|>⟧",
    # As Llama 2's: no opening, and spaces around a trimmed answer.
    _EACH
    + "{{ '[I] ' + m.content + ' [/I]' if m.role == 'user' else ' ' + m.content | trim + ' <|end|>' }}{% endfor %}": (
        "[I] a [/I]⟦ cat <|end|>⟧[I] cat [/I]⟦ a <|end|>⟧"
    ),
    # As Qwen3's, which treats the last answer in another way; and as Phi-3's, which ends the whole.
    _EACH + "{{ m.role }}:{{ '<t></t>' if loop.last and m.role != 'user' }}{{ m.content }}<|stop|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else '<|end|>' }}": (
        "user:a<|stop|>assistant:⟦cat<|stop|>⟧user:cat<|stop|>assistant:⟦<t></t>a<|stop|>⟧"
    ),
    # As DeepSeek-R1's, whose opening holds more than its answers do.
    _EACH + "{{ m.role }}:{{ m.content }}<|stop|>{% endfor %}{{ 'assistant:<t>' if add_generation_prompt }}": (
        "user:a<|stop|>assistant:⟦cat<|stop|>⟧user:cat<|stop|>assistant:⟦a<|stop|>⟧"
    ),
}


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_answers_are_found_in_templates_of_each_kind(models, template):
    roles = ("user", "assistant") * 2
    write_chats(
        "rows.jsonl",
        [[{"role": role, "content": own} for role, own in zip(roles, ("a", "cat", "cat", "a"), strict=True)]],
    )
    assert scored_texts(read(models, "rows.jsonl", template=template)) == [TEMPLATES[template]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (_EACH + "{{ m.content if m.role == 'user' }}<|stop|>{% endfor %}", "tokens cannot be found"),
        (_EACH + "{{ m.role }}: {{ m.content }}\n{% endfor %}", "would never stop"),
        ("{% for m in %}", "the chat template says"),
        ("chatml", "Name a .jinja file"),
    ],
)
def test_a_template_that_hides_the_answers_is_refused(models, template, message):
    write_chats("rows.jsonl", TURNS)
    with pytest.raises(framework.ConfigError, match=message):
        read(models, "rows.jsonl", template=template)


def test_all_bad_rows_are_reported_at_once_by_line(models, tmp_path):
    good = writers.write_pictures(tmp_path)[0]
    question, answer = good["messages"]
    rows = [
        good,
        good | {"messages": [question]},
        good | {"messages": [question, answer | {"role": "narrator"}]},
        good | {"images": ["0-0.png", "1-0.png"]},
        good | {"messages": [question | {"content": "cat " * 50}, answer]},
        good | {"images": ["gone.png"]},
        good | {"messages": [question, answer | {"tool_calls": [{"name": "f"}]}]},
        good | {"messages": "hello"},
        good | {"messages": [question, answer | {"content": " "}]},
    ]
    write_json_lines("rows.jsonl", rows)
    with pytest.raises(framework.DataError) as refusal:
        read(models, "rows.jsonl", "llava", max_length=40)
    kinds = {}
    for line in str(refusal.value).splitlines()[1:]:
        if line.startswith(" "):
            kinds[next(reversed(kinds))].append(int(line.split(":")[1]))
        else:
            kinds[line.partition(" (")[0]] = []
    assert kinds == {
        "Rows with no assistant turn": [2, 9],
        "Unknown roles": [3],
        "Rows whose images differ from their text's": [4],
        "Rows whose scored tokens would all be cut off": [5],
        "Missing or unreadable images": [6],
        "Rows that the chat template cannot take": [7],
        "Cells that cannot be used": [8],
    }


@pytest.mark.parametrize(
    ("rows", "name", "message"),
    [
        ([{"mr": "a", "ref": "b"}], "gpt2", "dataset.columns.prompt"),
        ([{"prompt": "a", "ref": "b"}] * 3, "gpt2", r"1 problem.\n.*\n.*no 'completion', only ref"),
        ([{"prompt": "a", "completion": "b", "image": "0.png"}], "gpt2", "model=image_to_text"),
        ([{"messages": TURNS[0] * 2}], "gpt2", "'transcript'.*\n.*has no chat template"),
        ([{"id": 1, "messages": turns} for turns in TURNS], "llama", "also the id of line 1"),
    ],
)
def test_a_file_that_cannot_be_meant_is_refused(models, rows, name, message):
    write_json_lines("rows.jsonl", rows)
    with pytest.raises(framework.DataError, match=message):
        read(models, "rows.jsonl", name)


def test_inspect_marks_the_scored_tokens_and_counts_cut_rows(models, capsys):
    write_json_lines("rows.jsonl", [{"prompt": "a", "completion": " cat" * count} for count in (2, 30, 40)])
    assert (
        lockstep.main(["inspect", *on(models / "gpt2", "rows.jsonl"), "dataset.max_length=5", "training.max_epochs=1"])
        == 0
    )
    shown, warned = capsys.readouterr()
    assert "a⟦ cat cat<|end|>⟧" in shown
    assert "a⟦ cat cat cat cat⟧" in shown
    assert "2 of 3 rows of train are cut short at 5 tokens (dataset.max_length); the first is rows.jsonl:2" in warned


def test_held_out_rows_share_no_prompt_with_training(models):
    write_chats("rows.jsonl", [[turns[0], own[1]] for turns in conversations(30) for own in TURNS])
    builder = read(models, "rows.jsonl", val_fraction=0.2, test_fraction=0.2)
    prompts = [{item["prompt"] for item in builder.load(split).prompts} for split in ("train", "val", "test")]
    assert all(prompts)
    assert sum(map(len, prompts)) == len(set.union(*prompts))


def test_plain_text_is_tokenized_as_one_piece_and_each_token_scored_once(models, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 50)
    documents = [
        "\n".join(turn["content"] for turns in conversations(9, seed=seed) for turn in turns) for seed in (0, 1)
    ]
    Path("books").mkdir()
    Path("books/a.txt").write_text(documents[0], encoding="utf-8-sig", newline="\r\n")
    Path("books/b.txt.gz").write_bytes(gzip.compress(documents[1].encode()))
    Path("books/.DS_Store").write_bytes(b"\0\0")
    write_json_lines("books.jsonl", [{"Text": own} for own in documents])
    first, second = writers.tokenizer()(documents).input_ids
    expected, needs = [*first, 1, *second], framework.models.CausalLM.data_needs(str(models / "gpt2"))
    for files in ("books", "books/*.t*", ["books/a.txt", "books/b.txt.gz"], "books.jsonl"):
        splits = contents(prepared(framework.data.Text, train=files, model_needs=needs, max_length=16, split_by="id"))
        end = int(0.9 * len(expected))
        assert [token for item in splits["train"] for token in item["targets"]] == expected[1:end]
        assert [token for item in splits["val"] for token in item["input_ids"]] == expected[end:-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [("é".encode("latin-1") * 9, "not UTF-8"), (b"", "no text to learn"), (b"a\0b\0", "no text in UTF-8")],
)
def test_a_file_that_is_no_text_is_named(content, message):
    Path("input.txt").write_bytes(content)
    with pytest.raises(framework.DataError, match=rf"input\.txt.*{message}"):
        prepared(framework.data.Text, train="input.txt")


def test_turns_that_are_meant_as_context_are_not_scored(models):
    (one, two), (three, four) = TURNS
    layouts = [
        ([{"prompt": [one, two, three], "completion": [four]}], {}),
        (
            [{"messages": [one, two, three], "reply": four["content"]}],
            {"columns": {"messages": "messages", "completion": "reply"}},
        ),
        *(([{"messages": [one, two | {key: False}, three, four]}], {}) for key in ("weight", "train")),
    ]
    for number, (rows, arguments) in enumerate(layouts):
        write_json_lines(f"{number}.jsonl", rows)
        (shown,) = scored_texts(read(models, f"{number}.jsonl", **arguments))
        assert (shown.count("⟦"), "a mat" in shown, shown.endswith('⟦and "fast"<|stop|>⟧')) == (1, True, True)


def test_questions_beside_an_instruction_and_squads_answers_are_read(models):
    write_json_lines(
        "rows.jsonl", [{"instruction": "a", "question": "cat", "answers": {"text": ["mat"], "answer_start": [0]}}]
    )
    assert scored_texts(read(models, "rows.jsonl", "gpt2")) == [r"a\n\ncat⟦mat<|end|>⟧"]


def test_rows_that_share_their_examples_are_held_out_by_their_question(models):
    write_chats("rows.jsonl", [[*TURNS[0], *TURNS[1], *turns] for turns in conversations(30)])
    builder = read(models, "rows.jsonl", val_fraction=0.1, test_fraction=0.1)
    assert [len(builder.load(split)) for split in ("train", "val", "test")] == [24, 3, 3]


@pytest.mark.parametrize(
    ("rows", "arguments", "message", "remedy"),
    [
        ([{"messages": TURNS[0]}] * 30, {"val_fraction": 0.1}, "val split has 0% of the rows", {"val_fraction": 0}),
        ([{"messages": TURNS[0], "photo": "0.png"}], {"name": "llava"}, "one of photo", {"columns": {"image": None}}),
    ],
)
def test_a_lost_split_or_column_of_images_is_refused_until_the_config_says_so(models, rows, arguments, message, remedy):
    write_json_lines("rows.jsonl", rows)
    with pytest.raises(framework.ConfigError, match=message):
        read(models, "rows.jsonl", **arguments)
    assert len(read(models, "rows.jsonl", **arguments | remedy).load("train")) == len(rows)


def test_reasoning_that_the_template_has_no_place_for_is_scored_and_no_tools_are_none(models):
    write_json_lines(
        "rows.jsonl", [{"messages": [TURNS[0][0], TURNS[0][1] | {"reasoning_content": "hm"}], "tools": []}]
    )
    assert r"⟦<think>\nhm\n</think>\n\n" in scored_texts(read(models, "rows.jsonl"))[0]


def test_a_template_with_no_place_for_images_is_refused(models):
    write_chats("rows.jsonl", TURNS)
    with pytest.raises(framework.ConfigError, match="needs one that writes its image token"):
        read(models, "rows.jsonl", "llava", template="transcript")
