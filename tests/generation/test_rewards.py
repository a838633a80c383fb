"""The shipped rewards, and what happens when a reward fails."""

import signal
import threading
from pathlib import Path

import pytest
import torch

import framework
from framework.rewards import ExactMatch, Format, LengthPenalty, RewardModel
from framework.utils import time_limit
from tests.support import rewards, writers
from tests.support.multimodal import write_json_lines
from tests.support.rewards import on, write_prompts

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


@pytest.mark.parametrize(
    ("arguments", "answer", "right", "wrong"),
    [
        ({}, "Paris", ["Paris", " paris\n"], ["It is Paris", ""]),
        ({"ignore_case": False}, ["Paris", 3], ["Paris", "3.0"], ["paris", "3,0"]),
        ({"pattern": NUMBER}, "5 * 200 = 1000\n#### 1,000", ["7 or 1000.", "$1,000.00"], ["1000 or 7", "-1000", "x"]),
        ({"pattern": "<a>(.*?)</a>"}, 0.00001, ["<a>\n0.00001</a>"], ["0.00001", "<a>1/100000</a>", "<a>nan</a>"]),
        ({"pattern": "<a>(.*?)</a>", "column_pattern": "#### (.*)"}, "2+2\n#### 4", ["<a>4</a>"], ["<a>2+2</a>"]),
    ],
)
def test_exact_match(arguments, answer, right, wrong):
    texts = [*right, *wrong]
    assert ExactMatch(**arguments)(texts, [{"answer": answer}] * len(texts)) == [1] * len(right) + [0] * len(wrong)


def test_format_and_length():
    texts = ["<t>a\nb</t>", "<t>a</t> and so much more", ""]
    assert Format("<t>.*</t>")(texts, [{}] * 3) == [1, 0, 0]
    assert LengthPenalty(5, 15)(texts, [{}] * 3) == [-0.5, -1, 0]
    with pytest.raises(ValueError, match="is no regular expression"):
        Format("(")


def test_no_shipped_reward_executes_a_text():
    code = "__import__('pathlib').Path('ran').touch()"
    for reward in (ExactMatch(), ExactMatch(pattern=".+"), Format(".*"), LengthPenalty()):
        reward([code, "1+1", "9" * 5000], [{"answer": 2}] * 3)
    assert not Path("ran").exists()
    assert ExactMatch()(["1+1"], [{"answer": 2}]) == [0]


def test_a_reward_model_gives_the_scores_of_transformers(models):
    import transformers as library

    chat = library.AutoModelForSequenceClassification.from_pretrained(models / "llama", num_labels=1)
    labels = {"id2label": {0: "bad", 1: "good"}}
    pairs = library.AutoModelForSequenceClassification.from_pretrained(models / "bert", **labels)
    for name, network, template in (("chat", chat, writers.CHATML), ("pairs", pairs, None)):
        network.save_pretrained(name)
        writers.tokenizer(template).save_pretrained(name)
    texts, turns = ["the cat sat", ""], [{"role": "user", "content": "a dog"}]
    rows, tokenizer = [{"prompt_messages": turns}] * 2, writers.tokenizer()
    with torch.no_grad():
        for number, text in enumerate(texts):
            inputs = tokenizer.apply_chat_template(
                [*turns, {"role": "assistant", "content": text}], return_tensors="pt"
            )
            assert RewardModel("chat").eval()(texts, rows)[number] == pytest.approx(chat(**inputs).logits.item())
        good = pairs(**tokenizer("a dog", texts[0], return_tensors="pt")).logits.softmax(1)[0, 1].item()
        assert RewardModel("pairs", "good").eval()(texts, rows)[0] == pytest.approx(good)
    with pytest.raises(ValueError, match=r"label must name the class.*bad, good"):
        RewardModel("pairs")
    with pytest.raises(ValueError, match="no trained classifier"):
        RewardModel(str(models / "llama"))
    write_prompts("prompts.jsonl", 2)
    scores = writers.train("run", *on(models / "llama"), "rewards=model", "rewards.model.name=chat")["val"]
    assert scores["reward"] == scores["reward/model"] != 0
    assert not any("score" in name for name in rewards.runs.weights("run"))


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raises", r"failed for prompts.jsonl:3: KeyError: 'missing' \(at .*rewards.py:\d+\)"),
        ("exits", "failed for prompts.jsonl:3: SystemExit"),
        *((fault, "gave no answer within 0.5 s for prompts.jsonl:3") for fault in ("sleeps", "backtracks", "swallows")),
        ("not_finite", "gave nan for prompts.jsonl:3, on the text"),
        ("none", "gave None for prompts.jsonl:3"),  # github.com/modelscope/ms-swift/issues/8123
        ("few", "gave 1 values for prompts.jsonl:3, and got 4 of its texts"),
        ("one", "gave 1.0 for prompts.jsonl:3"),
    ],
)
def test_a_failing_reward_is_named_with_its_row(models, fault, said):
    write_prompts("prompts.jsonl", 3)
    words = [f"rewards.mine={{_target_:{rewards.__name__}.Faulty,fault:{fault}}}", "distributed.reward_timeout=0.5"]
    with pytest.raises(framework.RunFailed, match=f"at update 1: rewards.mine {said}"):
        writers.train("run", *on(models / "llama"), *words, "model.lora=null", "training.micro_batch_size=3")
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_a_call_that_no_signal_reaches_is_reported(monkeypatch):
    monkeypatch.setattr(time_limit, "GRACE_SECONDS", 0.01)
    reported = threading.Event()

    def call():
        with pytest.raises(time_limit.TimedOut), time_limit.TimeLimit(0.01) as limit:
            limit.call(lambda: reported.wait(20), reported.set)

    (thread := threading.Thread(target=call)).start()
    thread.join()
    assert reported.is_set()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "rewards: is empty, and update_rule needs a reward"),
        ([f"rewards.mine._target_={rewards.__name__}.trl_style"], r"must take \(texts, rows\)"),
        ([f"rewards.mine._target_={rewards.__name__}.half_ported"], r"must take \(texts, rows\)"),
        (["rewards=exact_match"], r"rewards.exact_match cannot score[^$]*prompts.jsonl:2: it has no column 'answer'"),
        (["rewards=length", "generation.num_completions=1"], "needs at least 2"),
        (
            ["rewards=length", "generation.max_new_tokens=240"],
            "the prompt at prompts.jsonl:2 leaves the model room for",
        ),
        (["rewards=length", "dataset.max_length=20"], "prompts.jsonl:2: it has over 20 tokens"),
    ],
)
def test_what_cannot_work_is_refused_before_training(models, words, said):
    write_json_lines("prompts.jsonl", [{"prompt": "a", "answer": 1}, {"prompt": "the cat " * 9}])
    with pytest.raises(framework.LockstepError, match=said) as raised:
        writers.train("run", *on(models / "llama"), "model.lora=null", *words)
    assert raised.value.exit_code == 2
