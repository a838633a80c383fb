"""Log-probabilities and the reference model, beside transformers on each row alone."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import framework
from framework.models.lora.adapters import add_lora
from framework.models.reference import remove_dropout
from framework.step.transfer import to_device
from framework.tasks.language.models import token_loss
from framework.tasks.language.processing.token_batches import collate_tokens
from tests.support.writers import FAMILY_SETTINGS, LLAMA

PROMPT = [5, 9, 2, 7, 7, 3]
ROWS = [([*PROMPT, 4, 8, 1], 6), ([5, 9, 30, 31], 1), ([*PROMPT, 4, 6, 6, 1], 6), ([*PROMPT, 4, 8, 1], 6)]
LABELS = [torch.tensor([-100] * start + ids[start:]) for ids, start in ROWS]
ITEMS = [{"input_ids": torch.tensor(ids[:-1]), "targets": own[1:]} for (ids, _), own in zip(ROWS, LABELS, strict=True)]


@pytest.mark.parametrize(
    ("kind", "head_trains"), [("llama", False), ("mistral", True), ("phi", True), ("granite", True), ("opt", False)]
)
def test_each_tokens_value_and_gradient_is_the_librarys(kind, head_trains, monkeypatch):
    import transformers

    monkeypatch.setattr(token_loss, "_LOGITS_AT_ONCE", 200)
    known = transformers.AutoConfig.for_model(kind)
    config = {name: value for name, value in LLAMA.items() if hasattr(known, name)} | FAMILY_SETTINGS.get(kind, {})
    torch.manual_seed(0)
    ours = framework.models.CausalLM(config={"model_type": kind, **config}, vocab_size=50, pad_id=0, eos_id=1)
    remove_dropout(ours)
    ours.use_fixed_shapes()
    theirs = type(ours.network)(type(known).from_dict(ours.network.config.to_dict())).eval()
    theirs.load_state_dict(ours.network.state_dict())
    for network in (ours.network, theirs):
        network.get_output_embeddings().requires_grad_(head_trains)
    expected = torch.nn.utils.rnn.pad_sequence(
        [
            -torch.nn.functional.cross_entropy(
                theirs(item["input_ids"][None]).logits[0] / 0.7, item["targets"], reduction="none"
            )
            for item in ITEMS
        ],
        batch_first=True,
    )
    (expected * (weights := torch.randn_like(expected))).sum().backward()
    for packed, shares in itertools.product((False, True), repeat=2):
        ours.zero_grad()
        found = framework.models.log_probs(ours, collate_tokens(ITEMS, packed, shares), temperature=0.7)
        (found.tokens * weights).sum().backward()
        assert_close(found.tokens, expected, atol=1e-4, rtol=1e-5)
        assert_close(found.sequences, expected.sum(1), atol=1e-4, rtol=1e-5)
        assert found.mask.sum(1).tolist() == [3, 3, 4, 3]
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(own.grad, other.grad, atol=2e-4, rtol=1e-4)


def test_a_shared_prefix_reaches_the_layers_once():
    model, seen = framework.models.CausalLM(config={"model_type": "llama", **LLAMA}, vocab_size=50), []
    model.network.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    framework.models.log_probs(model, collate_tokens(ITEMS, True, True))
    assert seen == [(1, 8 + 1 + 2)]


@pytest.mark.parametrize(
    ("lora", "adapters_are_new"),
    [
        (None, True),
        ({"modules_to_save": ["lm_head"], "init_lora_weights": False}, True),
        ({"use_dora": True, "init_lora_weights": False}, False),
    ],
)
def test_the_reference_is_the_starting_model_and_holds_no_state(models, lora, adapters_are_new):
    model, batch = framework.models.CausalLM(str(models / "llama")), collate_tokens(ITEMS, True)
    start = framework.models.log_probs(model, batch).tokens
    if lora:
        add_lora(model, lora)
    if not adapters_are_new:
        start = framework.models.log_probs(model, batch).tokens
    (reference := framework.models.Reference()).keep(model, adapters_are_new)
    framework.models.log_probs(model, batch).sequences.sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    trained = framework.models.log_probs(model, batch).tokens
    with reference.applied(model):
        assert_close(framework.models.log_probs(model, batch).tokens, start, atol=1e-6, rtol=0)
    assert torch.equal(framework.models.log_probs(model, batch).tokens, trained)
    assert (trained - start).abs().max() > 0.1
    assert model.training
    assert not reference.state_dict()


def test_the_gpus_layout_of_shared_prefixes_gives_the_same_values():
    """A GPU gets the samples' ends in a tensor, and attends for all in one call. On a CPU, a mask stands in for it."""
    model = framework.models.CausalLM(config={"model_type": "llama", **LLAMA}, vocab_size=50)
    batch = collate_tokens(ITEMS, True, True)
    expected = framework.models.log_probs(model, batch).tokens

    def with_ends(_, arguments, options):
        ends = torch.tensor([0, *options.pop("sample_lengths")]).cumsum(0)
        return arguments, options | {"sample_ends": ends, "longest_sample": 1024}

    model.network.register_forward_pre_hook(with_ends, with_kwargs=True)
    assert_close(framework.models.log_probs(model, batch).tokens, expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_values_and_gradients_of_the_cpu():
    model = framework.models.CausalLM(config={"model_type": "llama", **LLAMA}, vocab_size=50)
    results = []
    for device in ("cpu", "cuda"):
        model.to(device).zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            tokens = framework.models.log_probs(
                model, to_device(collate_tokens(ITEMS, True, True), torch.device(device))
            )
        tokens.sequences.sum().backward()
        results.append(
            (tokens.tokens.flatten().cpu(), torch.cat([own.grad.flatten() for own in model.parameters()]).cpu())
        )
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < 0.1 * expected.norm()
