"""The fast writer with real CUDA graphs."""

import copy
import gc
import warnings

import pytest
import torch

import framework
from framework.models.lora.adapters import add_lora
from framework.utils.process_state import evaluating, restoring_process_state
from tests.generation.fast_writing import each_alone, prompts, tiny, write, write_fast
from tests.support.writers import conversations, on, predictions, train, write_chats

pytestmark = pytest.mark.gpu

SAMPLED = {"do_sample": True, "top_k": 300, "top_p": 0.9, "repetition_penalty": 1.2, "no_repeat_ngram_size": 3}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mistral", "qwen3", "gemma3_text"])
def test_graphs_write_what_generate_writes(kind):
    model, texts = tiny(kind).cuda(), prompts(40)
    assert write_fast(model, texts, max_new_tokens=30)[-4:] == each_alone(model, texts[-4:], max_new_tokens=30)
    assert model._fast_generator._replays


def test_experts_write_the_same_on_either_path():
    model, texts = tiny("mixtral").cuda(), prompts(3)
    assert write(model, texts) == each_alone(model, texts)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sampled_text_is_the_cpus(deterministic):
    model, texts = tiny(vocabulary=700), prompts(5)
    expected = write_fast(model, texts, min_new_tokens=3, **SAMPLED)
    with restoring_process_state():
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        assert write_fast(model.cuda(), texts, min_new_tokens=3, **SAMPLED) == expected
        assert write_fast(model, texts[2:3], min_new_tokens=3, **SAMPLED) == expected[2:3]


def test_the_host_does_not_wait_at_each_token():
    model, texts, long = tiny().cuda(), prompts(3), {"max_new_tokens": 300, "min_new_tokens": 300}
    write_fast(model, texts, **long)
    with warnings.catch_warnings(record=True, action="always") as waits:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            write_fast(model, texts, **long)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < len(waits) < 50


@pytest.mark.parametrize("lora", [False, True])
def test_graphs_see_changed_weights_under_autocast_and_are_freed(lora):
    model, texts, held = tiny(dtype="bfloat16" if lora else "float32"), prompts(3), []
    if lora:
        add_lora(model, {"target_modules": "all-linear", "init_lora_weights": False})
    model.cuda().train()
    for _ in range(3):
        with evaluating(model), torch.autocast("cuda", torch.bfloat16):
            before = write_fast(model, texts)
            for parameter in model.parameters():
                parameter.mul_(-1.2 if parameter.requires_grad else 1)
            assert before != write_fast(model, texts) == write_fast(copy.deepcopy(model), texts)
        gc.collect()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[2] <= held[1]


def test_a_loaded_model_writes_in_its_runs_precision(models):
    chats = write_chats("rows.jsonl", conversations(3))
    train("run", *on(models / "llama", "rows.jsonl"), "training.precision=bf16")
    model, dtypes = framework.load_model("run", device="cuda"), set()
    model.module.network.lm_head.register_forward_hook(lambda _, __, scores: dtypes.add(scores.dtype))
    rows = model.predict_batch([{"messages": messages[:-1]} for messages in chats])
    assert [row["text"] for row in rows] == [row["text"] for row in predictions("run")]
    assert dtypes == {torch.bfloat16}
    assert model.module._fast_generator._replays
