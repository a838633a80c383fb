"""GRPO's loss and gradients beside TRL's GRPOTrainer, given the same completions."""

import pytest

from tests.support.rewards import assert_like_trl
from tests.support.writers import conversations

PROMPTS = [chat[:-1] for chat in conversations(3, turns=2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "options"),
    [
        (True, {}),
        (True, {"beta": 0.5, "temperature": 0.7, "epsilon": 0.1, "epsilon_high": 0.3}),
        (False, {"beta": 0.5, "scale_rewards": False}),
        (False, {"mask_truncated_completions": True, "words": ["generation.max_new_tokens=120"]}),
    ],
)
def test_a_tiny_model(models, lora, options):
    ours, theirs = assert_like_trl(str(models / "llama"), PROMPTS, lora, 0.3 if lora else 0.05, **options)
    assert ours["clipped_share"] > 0 or "words" in options
    assert ours["clipped_share"] == pytest.approx(theirs["clip_ratio/region_mean"], abs=1e-6)
    if "words" in options:
        assert 0 < ours["unfinished_share"] < 1


@pytest.mark.hub
@pytest.mark.timeout(600)
@pytest.mark.parametrize("lora", [True, False])
def test_smollm(lora):
    system = {"role": "system", "content": "Be brief."}
    prompts = [[system, {"role": "user", "content": text}] for text in ("Name a colour.", "2 + 2?")]
    name, rate = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1 if lora else 5e-4
    ours, _ = assert_like_trl(name, prompts, lora, rate, size=3, beta=0.5)
    assert ours["kl"] > 1e-3
