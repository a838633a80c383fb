"""The loss of the scored tokens. Only their states reach the vocabulary, and a chunk at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framework.tasks.language.models.packing import PACKABLE
from framework.tasks.language.processing.token_batches import UNSCORED

# Their logits are what the last layer gives. Others scale, cap or shift them, which is left to the library.
_PLAIN_LOGITS = {*PACKABLE, "t5", "mt5", "umt5", "opt", "phi3", "bloom", "idefics3", "smolvlm", "llava"}
_PLAIN_LOGITS -= {"granite", "cohere"}
_LOGITS_AT_ONCE = 2**24
_MORE_ON_A_GPU = 8  # Each chunk reads the whole weight matrix, which a GPU is slower at than at multiplying.


def token_loss(network: Any, inputs: dict[str, Any], places: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
    """The sum of the cross-entropies of `targets`, which the states at these rows and columns predict.

    A target that is `UNSCORED` adds nothing.
    """
    head = network.get_output_embeddings()
    if head is None:
        logits = network(**inputs).logits[places]
    elif type(head).forward is nn.Linear.forward and _has_plain_logits(network.config):
        # In the layer's own call, where FSDP has gathered its weight.
        with _forward_of(head, lambda states: _chunked(states[places], head, targets).view(1, 1, 1)):
            loss: Tensor = network(**inputs).logits.reshape(())
            return loss
    else:
        whole = head.forward
        with _forward_of(head, lambda states: whole(states[places][None])):
            logits = network(**inputs).logits[0]
    return nn.functional.cross_entropy(logits.float(), targets, reduction="sum")


def _has_plain_logits(config: Any) -> bool:
    text = config.get_text_config()
    return {config.model_type, text.model_type} <= _PLAIN_LOGITS and not getattr(text, "final_logit_softcapping", None)


@contextmanager
def _forward_of(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    own = vars(module).get("forward")  # Activation checkpointing sets one.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": own} if own else {})


def _chunked(states: Tensor, head: Any, targets: Tensor) -> Tensor:
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    loss: Tensor = _LinearCrossEntropy.apply(states, head.weight, head.bias, targets, dtype, torch.is_grad_enabled())
    return loss


class _LinearCrossEntropy(torch.autograd.Function):
    """The gradients are taken with the loss, so that no logit is kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype, trains: bool
    ) -> Tensor:
        of_states, of_weight, of_bias = gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and trains and is_needed else None
            for tensor, is_needed in zip((states, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        matrix, shift = weight.to(dtype), None if bias is None else bias.to(dtype)
        most = _LOGITS_AT_ONCE * (1 if states.is_cpu else _MORE_ON_A_GPU)
        loss, chunks = states.new_zeros((), dtype=torch.float32), -(-len(states) * len(weight) // most)
        step = max(1, -(-len(states) // max(1, chunks)))
        for start in range(0, len(states), step):
            own, wanted = states[start : start + step].to(dtype), targets[start : start + step, None]
            is_scored, wanted = wanted != UNSCORED, wanted.clamp(min=0)
            logs = nn.functional.linear(own, matrix, shift).log_softmax(1, dtype=torch.float32)
            loss -= (logs.gather(1, wanted) * is_scored).sum()
            if all(gradient is None for gradient in gradients):
                continue
            # With a tensor to add, a deterministic run would sort the places first, though each row has only one.
            errors = logs.exp_().scatter_(1, wanted, -1, reduce="add").to(dtype)
            own = own * is_scored  # Masking the small tensors saves a pass over the errors.
            if of_states is not None:
                of_states[start : start + step] = (errors @ matrix) * is_scored
            if of_weight is not None and dtype == torch.float32:
                of_weight.addmm_(errors.T, own)
            elif of_weight is not None:
                of_weight += errors.T @ own
            if of_bias is not None:
                of_bias += (errors * is_scored).sum(0, dtype=torch.float32)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), None, None, None
