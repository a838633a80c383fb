"""DPO's loss and gradients beside TRL's DPOTrainer."""

import pytest

from tests.support.preferences import assert_like_trl, write_pairs

TEXTS = [
    {"prompt": "the cat sat", "chosen": " on a mat", "rejected": " far and fast and far<|end|>"},
    {"prompt": "the cat sat", "chosen": " on a mat", "rejected": " on a dog"},
    {"prompt": "a dog", "chosen": " ran", "rejected": " sat on the cat"},
]


@pytest.mark.parametrize("lora", [True, False])
def test_turns(models, lora):
    assert_like_trl(str(models / "llama"), write_pairs("rows.jsonl", 5), lora, 0.02 if lora else 0.003)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["texts", "implicit texts", "implicit turns"])
def test_other_layouts(models, layout):
    rows = write_pairs("rows.jsonl", 5) if layout == "implicit turns" else TEXTS
    if layout != "texts":
        rows = [{role: row["prompt"] + row[role] for role in ("chosen", "rejected")} for row in rows]
    assert_like_trl(str(models / "llama"), rows, True, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "beta", "rate"), [("sigmoid_norm", 2.0, 0.02), ("ipo", 0.5, 0.005)])
def test_length_normalised_forms(models, kind, beta, rate):
    words = [f"losses.dpo.loss_type={kind}", f"losses.dpo.beta={beta}"]
    assert_like_trl(str(models / "llama"), write_pairs("rows.jsonl", 5), True, rate, *words, loss_type=kind, beta=beta)


@pytest.mark.hub
@pytest.mark.timeout(600)
@pytest.mark.parametrize("lora", [True, False])
def test_smollm(lora):
    system, question = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}
    rows = [
        {"prompt": [system, question]}
        | {
            role: [{"role": "assistant", "content": text}]
            for role, text in zip(("chosen", "rejected"), two, strict=True)
        }
        for two in (("Blue.", "I will not."), ("Red is one.", "Seven"))
    ]
    assert_like_trl("HuggingFaceTB/SmolLM2-135M-Instruct", rows, lora, 0.05 if lora else 1e-4)
