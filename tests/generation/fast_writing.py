"""What the tests of the fast writer share, on a CPU and on a GPU."""

from unittest import mock

import torch

import framework
from framework.inference.generation import generation_settings
from tests.support.writers import FAMILY_SETTINGS, LLAMA

_GREEDY = {"max_new_tokens": 12, "num_beams": 1, "do_sample": False, "temperature": 1.0, "seed": 0, "examples": 0}
_GREEDY |= dict.fromkeys(("min_new_tokens", "length_penalty", "repetition_penalty", "no_repeat_ngram_size"))
_GREEDY |= dict.fromkeys(("top_k", "top_p", "val_prompts")) | {"num_completions": 1, "batch_size": 64}
STOPS = [1, 7, 11]


def tiny(kind="llama", vocabulary=50, **more):
    import transformers

    known = transformers.AutoConfig.for_model(kind)
    config = {name: value for name, value in LLAMA.items() if hasattr(known, name)} | FAMILY_SETTINGS.get(kind, {})
    config |= {"model_type": kind, "max_position_embeddings": 1024}
    torch.manual_seed(0)
    return framework.models.CausalLM(config=config, vocab_size=vocabulary, pad_id=0, eos_id=1, **more).eval()


def prompts(count, longest=9, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, 50, (longest - 2 * n % longest,), generator=generator).tolist() for n in range(count)]


def write(model, texts, stop_ids=STOPS, **changes):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), True).to(model.network.device)
    batch = {"input_ids": ids, "text_lengths": list(map(len, texts)), "noise_key": list(map(str, texts))}
    with torch.no_grad():
        return model(batch | {"stop_ids": stop_ids, "generation": generation_settings(_GREEDY, changes)})["tokens"]


def write_fast(model, texts, **changes):
    with mock.patch.object(model.network, "generate", side_effect=AssertionError("The fast writer gave up.")):
        return write(model, texts, **changes)


def each_alone(model, texts, **options):
    """By transformers."""

    def alone(text):
        ids = torch.tensor([text], device=model.network.device)
        given = {"max_new_tokens": 12, "eos_token_id": STOPS, "attention_mask": torch.ones_like(ids)} | options
        written = model.network.generate(ids, **given)[0, len(text) :].tolist()
        return written[:-1] if written[-1] in STOPS else written

    return list(map(alone, texts))
