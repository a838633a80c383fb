"""Language models whose batches are filled up to a few shapes: replayed, compiled once, and with the GPU's kernel."""

import pytest
import torch

import framework
from framework.step.compiling import compiled_layers, repeated_layers
from framework.step.transfer import to_device
from framework.tasks.language.models import layout, packing
from framework.tasks.language.models.packing import PACKABLE
from framework.tasks.language.processing.token_batches import collate_tokens
from tests.support import runs, writers
from tests.support.writers import LLAMA, conversations, on, write_chats

ON_EACH = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
WINDOWS = {"mistral": {"sliding_window": 16}, "gemma3_text": {"sliding_window": 16}}


def tiny(kind="llama", **own):
    import transformers

    known = transformers.AutoConfig.for_model(kind)
    sizes = {name: value for name, value in (LLAMA | {"hidden_size": 64}).items() if hasattr(known, name)}
    torch.manual_seed(0)
    config = {"model_type": kind, **sizes, **own}
    return framework.models.CausalLM(config=config, vocab_size=50, pad_id=0, eos_id=1)


def batch_of(lengths, device="cpu"):
    rows = [torch.randint(2, 50, (length + 1,), generator=torch.Generator().manual_seed(length)) for length in lengths]
    batch = collate_tokens([{"input_ids": ids[:-1], "targets": ids[1:]} for ids in rows], packed=True)
    return to_device(batch, torch.device(device))


def gradients(model, batch, dtype=None):
    model.zero_grad()
    with torch.autocast(batch["input_ids"].device.type, dtype, enabled=dtype is not None):
        loss = model(batch)["token_loss"]
    loss.backward()
    return torch.cat([own.grad.flatten() for own in model.parameters() if own.grad is not None]).cpu()


@ON_EACH
@pytest.mark.parametrize(
    ("name", "own"),
    [("llama", []), ("llama", ["model.lora=true", "training.micro_batch_size=4"]), ("gpt2", ["dataset.packing=false"])],
)
def test_changing_lengths_replay_to_the_eager_result_and_resume_to_the_bit(models, tmp_path, device, name, own):
    write_chats("rows.jsonl", conversations(40, turns=3 if name == "llama" else 1))
    words = [*on(models / name, "rows.jsonl"), *own, f"training.device={device}", "training.fixed_shapes=true"]
    words += ["training.batch_size=8", "training.max_updates=12", "training.evaluation_interval=12"]
    words += [f"env.user_dir={runs.LAB}", "callbacks.witness._target_=lab.faults.Witness"]
    words += ["optimizer={_target_:torch.optim.SGD,lr:0.01,momentum:0.9,fused:true}"]  # Adam would blow up rounding.
    runs.train(tmp_path / "eager", *words, "training.cuda_graph=false", config=None)
    words.append("training.cuda_graph=auto")
    runs.train(tmp_path / "graph", *words, config=None)
    with pytest.raises(framework.Interrupted):
        runs.train(tmp_path / "resumed", *words, config=None, fault="TERM:*:train:7")
    runs.train(tmp_path / "resumed", *words, config=None)
    log = runs.log_of(tmp_path / "graph")
    assert "without CUDA graphs" not in log
    assert "Samples are padded" not in log
    assert 1 <= log.count("Recorded a CUDA graph") <= 3
    assert runs.gap(tmp_path / "eager", tmp_path / "graph") < (1e-5 if device == "cpu" else 2e-3)
    assert runs.gap(tmp_path / "graph", tmp_path / "resumed") == 0


def test_a_sample_longer_than_any_recorded_shape_is_trained_whole(models, tmp_path):
    chats = conversations(15)
    chats.append([chats[0][0], {"role": "assistant", "content": " ".join(writers.WORDS * 15)}])
    write_chats("rows.jsonl", chats)
    words = [*on(models / "llama", "rows.jsonl"), *writers.SGD, "training.batch_size=4", "training.max_epochs=1"]
    words.append("training.sampling=sequential")
    runs.train(tmp_path / "tight", *words, config=None)
    runs.train(tmp_path / "graph", *words, "training.fixed_shapes=true", "training.cuda_graph=auto", config=None)
    assert "Recorded a CUDA graph" in runs.log_of(tmp_path / "graph")
    assert runs.gap(tmp_path / "tight", tmp_path / "graph") < 1e-5


def test_fixed_shapes_take_one_attention_call_a_layer(monkeypatch):
    model, calls, inner = tiny(), [], torch.nn.functional.scaled_dot_product_attention
    model.use_fixed_shapes()
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *own, **more: calls.append(1) or inner(*own, **more)
    )
    gradients(model, batch_of((9, 3, 20, 7)))
    assert len(calls) == LLAMA["num_hidden_layers"]


def test_sizes_are_few_and_never_too_small():
    sizes = {tokens: layout.round_up(tokens, 256, 8) for tokens in range(1, 70_000)}
    assert all(tokens <= size <= max(tokens + 255, tokens * 1.125) for tokens, size in sizes.items())
    assert len(set(sizes.values())) < 50


@pytest.mark.compiler
def test_one_compiled_layer_serves_all_layers_and_lengths():
    from torch._dynamo.testing import CompileCounterWithBackend

    model, counter = tiny(), CompileCounterWithBackend("aot_eager")
    model.use_fixed_shapes()
    batches = [batch_of(lengths) for lengths in ((100, 30), (200, 150, 3), (250, 250, 240, 9))]
    expected = [gradients(model, batch) for batch in batches]
    with torch.compiler.set_stance(force_backend=counter), compiled_layers(repeated_layers(model), "test"):
        torch.testing.assert_close([gradients(model, batch) for batch in batches], expected)
    assert counter.frame_count == 1
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("own", "dtype", "reason"),
    [
        ({}, torch.float32, "only in bf16 and fp16"),
        ({"attention_dropout": 0.1}, torch.bfloat16, "no attention dropout"),
        ({}, torch.bfloat16, "fails here"),  # As with an old torch: a CPU has no such kernel.
    ],
)
def test_what_the_kernel_cannot_do_is_named(own, dtype, reason):
    assert reason in packing.kernel_problem(tiny(**own).network.config, [5, 9], dtype, torch.device("cpu"))


def test_a_kernel_that_lets_samples_see_each_other_is_found(monkeypatch):
    def unmasked(query, key, value, *_):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)

    monkeypatch.setattr(packing, "_in_one_call", unmasked)
    config = tiny().network.config
    assert packing.kernel_problem(config, [14], torch.bfloat16, torch.device("cpu")) is None
    assert "differs from plain attention" in packing.kernel_problem(config, [5, 9], torch.bfloat16, torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [kind for kind in PACKABLE if kind not in ("mixtral", "qwen3_moe")])
def test_the_gpus_kernel_gives_the_cpus_gradients_in_one_call_a_layer(kind, monkeypatch):
    still = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0) if kind == "gpt2" else {}
    model, lengths = tiny(kind, initializer_range=0.02, **still, **WINDOWS.get(kind, {})), (90, 3, 41, 122)
    expected, calls, inner = gradients(model, batch_of(lengths)), [], packing._in_one_call
    model.cuda().use_fixed_shapes()
    gradients(model, batch_of(lengths, "cuda"), torch.bfloat16)  # The first pass checks the kernel.
    monkeypatch.setattr(packing, "_in_one_call", lambda *arguments: calls.append(1) or inner(*arguments))
    found = gradients(model, batch_of(lengths, "cuda"), torch.bfloat16)
    assert len(calls) == LLAMA["num_hidden_layers"]
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.gpu
@pytest.mark.timeout(400)
def test_compiled_layers_replay_and_resume_to_the_bit(models, tmp_path):
    write_chats("rows.jsonl", conversations(40, turns=3))
    words = [*on(models / "llama", "rows.jsonl"), "training.batch_size=8", "training.max_updates=14"]
    words += [f"env.user_dir={runs.LAB}", "callbacks.witness._target_=lab.faults.Witness", "training.compile=layers"]
    runs.train(tmp_path / "straight", *words, config=None)
    with pytest.raises(framework.Interrupted):
        runs.train(tmp_path / "resumed", *words, config=None, fault="TERM:*:train:7")
    runs.train(tmp_path / "resumed", *words, config=None)
    assert "Recorded a CUDA graph" in runs.log_of(tmp_path / "straight")
    assert "Going on without" not in runs.log_of(tmp_path / "straight")
    assert runs.gap(tmp_path / "straight", tmp_path / "resumed") == 0
