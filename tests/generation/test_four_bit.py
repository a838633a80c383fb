"""`model.quantize=nf4`, beside transformers with bitsandbytes and peft."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import framework
from framework.cli import lockstep
from framework.distributed import XLA, DeepSpeed
from framework.models.pretrained.four_bit import quantized_layers
from tests.support import preferences, rewards, runs, writers
from tests.support.ranks import assert_finished, run_jobs
from tests.support.tape import TapeRecorder
from tests.support.writers import SGD, conversations, on, train, write_chats

IDS = torch.tensor([[5, 90, 17, 200, 8]])
NF4 = ["model.quantize=nf4", "model.lora={r:4,lora_alpha:16,target_modules:all-linear}"]
CLASSES = {"t5": "AutoModelForSeq2SeqLM", "llava": "AutoModelForImageTextToText"}


def in_four_bits(name, dtype=torch.float32, device="cpu"):
    import transformers

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    loader = getattr(transformers, CLASSES.get(Path(name).name, "AutoModelForCausalLM"))
    network = loader.from_pretrained(name, quantization_config=settings, dtype=dtype, device_map={"": device})
    for layer in network.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bf16.
    return network


def exported(format):
    assert lockstep.main(["export", "run", "--format", format, "--to", format]) == 0
    return format


def test_updates_are_those_of_peft_on_bitsandbytes_in_a_plain_loop(models):
    import peft

    chats = write_chats("rows.jsonl", conversations(6, turns=2))
    words = [*on(models / "llama", "rows.jsonl"), *SGD, *NF4]
    train("run", *words, "optimizer.lr=0")
    base = in_four_bits(models / "llama")
    model = peft.PeftModel.from_pretrained(base, exported("peft"), is_trainable=True)
    optimizer, (whole, tokenizer) = torch.optim.SGD(model.parameters(), 0.1), writers.load(models / "llama")
    for _ in range(3):
        optimizer.zero_grad()
        writers.loss_alone(model, tokenizer, chats).backward()
        optimizer.step()
    more = ["training.max_updates=3", "training.micro_batch_size=4", "model.activation_checkpointing=true"]
    train("three", *words, *more)
    expected = {f"network.{name}": p.detach() for name, p in base.named_parameters() if p.requires_grad}
    assert runs.gap("three", expected) < 1e-5
    count = whole.num_parameters() + sum(map(torch.numel, expected.values()))
    assert f"{count:,} parameters" in runs.log_of("three")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("llama", "causal_lm", ["model.lora={r:4,use_dora:true,modules_to_save:[lm_head]}"]),
        ("llama", "causal_lm", ["model.lora=true", "model.dtype=bfloat16"]),
        ("gpt2", "causal_lm", ["model.lora={target_modules:[c_attn,c_proj,wte],bias:all}"]),
        ("t5", "seq2seq", ["model.lora={target_modules:all-linear}"]),
        ("llava", "image_to_text", ["model.lora={r:2}"]),
    ],
)
def test_both_exports_give_the_logits_of_the_run(models, name, kind, words):
    import peft
    import transformers

    write_chats("rows.jsonl", conversations(6))
    fast = ["training.max_updates=3", "optimizer.lr=0.02"]
    train("run", *on(models / name, "rows.jsonl", kind), "model.quantize=nf4", *words, *fast)
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if name == "t5" else {})
    network = framework.load_model("run").module.network
    ours, base = network(**inputs).logits, in_four_bits(models / name, network.dtype)
    assert (ours - base(**inputs).logits).abs().max() > 0.01
    adapted = peft.PeftModel.from_pretrained(base, exported("peft")).base_model.model
    assert_close(adapted(**inputs).logits, ours, atol=1e-5, rtol=0)
    loaded = runpy.run_path("peft/example.py")["load"]()
    assert quantized_layers(loaded[0] if name == "t5" else loaded.model)
    loader = getattr(transformers, CLASSES.get(name, "AutoModelForCausalLM"))
    merged = loader.from_pretrained(exported("transformers"))
    assert not quantized_layers(merged)
    assert_close(merged(**inputs).logits, ours.float(), atol=1e-4 if ours.dtype == torch.float32 else 0.2, rtol=0)


def test_a_resume_is_bit_for_bit_though_the_cpu_could_repack_the_weights(models, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    write_chats("rows.jsonl", conversations(12))
    words = [*on(models / "llama", "rows.jsonl"), *NF4, "model.lora.lora_dropout=0.2", "training.batch_size=4"]
    words += ["callbacks.ema={_target_:framework.training.EMA,decay:0.5}", "training.evaluate_at_start=true"]
    words += ["metrics=rouge"]
    train("whole", *words, "training.max_updates=5")
    for updates in (2, 5):
        train("run", *words, f"training.max_updates={updates}")
    assert runs.gap("run", "whole") == 0
    saved = torch.load("run/checkpoints/update-00000005/state.pt")["weights"]
    assert json.loads(saved.pop("model.base_model"))["quantized"]
    assert all("lora_" in name for name in [*saved, *runs.weights("run")])


def test_the_fast_generator_writes_what_transformers_writes(models, capsys, monkeypatch):
    import peft

    write_chats("rows.jsonl", conversations(4))
    train("run", *on(models / "llama", "rows.jsonl"), *NF4, "optimizer.lr=0.02")
    theirs = peft.PeftModel.from_pretrained(in_four_bits(models / "llama"), exported("peft")).base_model.model
    _, tokenizer = writers.load(models / "llama")
    questions = ["a cat", "the dog ran far and fast"]
    expected = [writers.text_alone(theirs, tokenizer, [{"role": "user", "content": own}]) for own in questions]
    monkeypatch.setattr(type(theirs), "generate", None)
    assert [
        row["text"] for row in framework.load_model("run").predict_batch([{"text": q} for q in questions])
    ] == expected
    capsys.readouterr()
    assert lockstep.main(["infer", "run", "--text", questions[0]]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == expected[0]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_dpo_and_grpo_train_as_on_the_dequantised_model_which_is_their_reference(models, task):
    weights = in_four_bits(models / "llama").dequantize().state_dict()
    save_file(weights, Path(shutil.copytree(models / "llama", "plain"), "model.safetensors"), {"format": "pt"})
    if task == "dpo":
        preferences.write_pairs("rows.jsonl", 6)
        words = preferences.on("plain", "rows.jsonl")
    else:
        rewards.write_prompts("rows.jsonl", 6)
        words = [*rewards.on("plain", "rows.jsonl"), rewards.VOWELS, "losses.grpo.beta=0.5"]
    words += [*SGD, "training.batch_size=2", "training.max_updates=3"]
    train("expected", *words)
    train("whole", *words, f"model.name={models / 'llama'}")
    train("run", *words, f"model.name={models / 'llama'}", "model.quantize=nf4")
    assert runs.gap("run", "expected") < 1e-5 < 1e-3 < runs.gap("run", "whole")


@pytest.mark.slow
def test_bf16_and_recorded_passes_train_as_plain_passes_do(models, monkeypatch):
    monkeypatch.setattr("framework.tasks.language.generation.fast_generator.recorder_for", lambda _: TapeRecorder())
    write_chats("rows.jsonl", conversations(8))
    Path("empty.yaml").write_text("training: {seed: 0}\n")
    words = [*on(models / "llama", "rows.jsonl"), *NF4, *SGD, "training.precision=bf16", "training.fixed_shapes=true"]
    words += ["training.batch_size=4", "training.max_updates=6", "metrics=rouge"]
    for name, graphs in (("plain", "false"), ("run", "true")):
        runs.train(name, *words, f"training.cuda_graph={graphs}", config="empty.yaml")
    assert runs.gap("run", "plain") == 0
    assert framework.load_model("run").module.network.dtype == torch.bfloat16
    assert "Recorded a CUDA graph" in runs.log_of("run")
    assert not any(words in runs.log_of("run") for words in ("Going on without", "transformers' generate"))


def test_adapters_pass_between_a_base_and_its_four_bits_but_to_no_other_base(models):
    write_chats("rows.jsonl", conversations(4))
    shutil.copytree(models / "gpt2", "base")
    words = [*on("base", "rows.jsonl"), *NF4]
    train("whole", *words, "model.quantize=null")
    train("run", *words, *SGD, "optimizer.lr=0", "checkpoint.init_from=whole")
    assert "another model.quantize" in runs.log_of("run")
    train("back", *words, *SGD, "optimizer.lr=0", "checkpoint.init_from=run", "model.quantize=null")
    assert runs.gap("whole", "run") == runs.gap("whole", "back") == 0
    weights = load_file("base/model.safetensors")
    weights["transformer.h.1.mlp.c_fc.weight"] *= 1.1  # The four bits stay, and only their scales change.
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    for use in (lambda: framework.load_model("run"), lambda: train("other", *words, "checkpoint.init_from=whole")):
        with pytest.raises(framework.ConfigError, match="The base model has changed since training"):
            use()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.lora=null", "model.quantize.* cannot be trained. Set model.lora=true"),
        ("backend=fsdp", "model.quantize.* backend=fsdp cannot hold"),
        ("backend=deepspeed", "model.quantize.* backend=deepspeed cannot hold"),
        ("backend=xla", "model.quantize.* backend=xla cannot hold"),
        ("model.quantize=int8", "model.quantize.*nf4"),
        ("training.meta_init=true", "training.meta_init"),
        ("model.pretrained=false", "quantize is for pretrained weights"),
        ("model.lora.modules_to_save=[mlp]", "modules_to_save.*'mlp' in four bits"),
        ("model.config={num_hidden_layers:3}", "model.quantize.* has no weights for model.layers.2"),
        ("model.name=experts", "model.quantize.* the experts of a mixtral"),
        ("model.name=quantised", "is quantised already"),
    ],
)
def test_what_cannot_work_is_refused_before_training(models, word, message, monkeypatch):
    import transformers

    for engine in (DeepSpeed, XLA):  # They need not be installed.
        monkeypatch.setattr(engine, "check_arguments", None)
    write_chats("rows.jsonl", conversations(4))
    if word == "model.name=experts":
        config = transformers.MixtralConfig(**writers.LLAMA, vocab_size=330, num_local_experts=2)
        config.save_pretrained(shutil.copytree(models / "llama", "experts"))
    if word == "model.name=quantised":
        in_four_bits(models / "llama").save_pretrained(shutil.copytree(models / "llama", "quantised"))
    with pytest.raises(framework.ConfigError, match=message):
        train("run", *on(models / "llama", "rows.jsonl"), *NF4, word)


@pytest.mark.slow
def test_three_workers_give_the_bits_of_one(models, tmp_path):
    write_chats(tmp_path / "rows.jsonl", conversations(9, turns=2))
    (tmp_path / "empty.yaml").write_text("training: {seed: 0}\n")
    words = [*on(models / "llama", tmp_path / "rows.jsonl"), *NF4, *SGD, "model.lora.lora_dropout=0.1", "metrics=rouge"]
    words += ["training.max_updates=3", "training.batch_size=6", "training.micro_batch_size=2"]
    jobs = {
        "exact": [*words, "training.deterministic=true"],
        "buckets": [*words, "backend=ddp", "backend.bucket_mb=0.001"],
    }
    three = run_jobs(tmp_path, 3, {name: ["config=empty.yaml", *own] for name, own in jobs.items()}, deadline=240)
    assert_finished([*three["exact"], *three["buckets"]])
    runs.train(tmp_path / "one", *jobs["exact"], config=tmp_path / "empty.yaml")
    runs.assert_same_bits(tmp_path / "exact", tmp_path / "one")
    assert runs.gap(tmp_path / "buckets", tmp_path / "one") < 1e-5


@pytest.mark.hub
def test_a_real_model_has_the_logits_of_transformers_and_its_adapter_loads_in_peft():
    import peft
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    write_chats("rows.jsonl", conversations(2))
    train("run", *on(name, "rows.jsonl"), *NF4, "optimizer.lr=0.003", "generation.max_new_tokens=2")
    ids = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
    model, theirs = framework.load_model("run"), in_four_bits(name)
    weights = [layer.weight for layer in quantized_layers(model.module).values()]
    held = sum(own.nbytes + own.quant_state.absmax.nbytes for own in weights)
    assert held == 30 * (2 * 576 * 576 + 2 * 576 * 192 + 3 * 576 * 1536) * 4.5 / 8
    with torch.no_grad():
        ours, untrained = model.module.network(ids).logits, theirs(ids).logits
        with model.adapted[""].peft_model.disable_adapter():
            assert_close(model.module.network(ids).logits, untrained, atol=1e-4, rtol=0)
        assert (ours - untrained).abs().max() > 0.1
        assert_close(peft.PeftModel.from_pretrained(theirs, exported("peft"))(ids).logits, ours, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gpu_trains_resumes_and_writes_as_transformers_does(models, precision):
    import peft

    write_chats("rows.jsonl", conversations(12))
    words = [*on(models / "llama", "rows.jsonl"), *NF4, "training.device=cuda", f"training.precision={precision}"]
    words += ["training.tf32=false", "training.batch_size=4", "optimizer.lr=0.01", "metrics=rouge"]
    train("whole", *words, "training.max_updates=8")
    for updates in (3, 8):
        train("run", *words, f"training.max_updates={updates}")
    assert runs.gap("run", "whole") == 0
    model = framework.load_model("run", device="cuda")
    base = in_four_bits(models / "llama", model.module.network.dtype, "cuda")
    theirs = peft.PeftModel.from_pretrained(base, exported("peft"))
    ours = model.module.network(IDS.cuda()).logits
    assert_close(theirs(IDS.cuda()).logits, ours, atol=1e-3 if precision == "fp32" else 0.2, rtol=0)
    if precision == "fp32":
        assert model.predict(text="a cat") == framework.load_model("run").predict(text="a cat")
