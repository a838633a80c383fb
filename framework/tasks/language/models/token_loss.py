"""The scored tokens' loss or log-probabilities. Only their states reach the vocabulary, and a chunk at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from framework.tasks.language.models.packing import PACKABLE
from framework.tasks.language.processing.token_batches import UNSCORED
from framework.utils.process_state import overriding

# Their logits are what the last layer gives. Others scale, cap or shift them, which is left to the library.
_PLAIN_LOGITS = {*PACKABLE, "t5", "mt5", "umt5", "opt", "phi3", "bloom", "idefics3", "smolvlm", "llava"}
_PLAIN_LOGITS -= {"granite", "cohere"}
_LOGITS_AT_ONCE = 2**24
_MORE_ON_A_GPU = 8  # Each chunk reads the whole weight matrix, which a GPU is slower at than at multiplying.


Places = tuple[Tensor, Tensor]  # The rows and columns of the states that predict the targets.


def token_loss(network: Any, inputs: dict[str, Any], places: Places, targets: Tensor) -> Tensor:
    """The sum of the cross-entropies of `targets`. One that is `UNSCORED` adds nothing."""
    if _has_plain_head(network):
        return _in_head(network, inputs, places, _LinearCrossEntropy, targets).reshape(())
    return nn.functional.cross_entropy(_logits(network, inputs, places), targets, reduction="sum")


def token_log_probs(
    network: Any, inputs: dict[str, Any], places: Places, targets: Tensor, temperature: float
) -> Tensor:
    """The log-probability of each of `targets`."""
    if _has_plain_head(network):
        return _in_head(network, inputs, places, _LinearLogProbs, targets, temperature)
    return -nn.functional.cross_entropy(_logits(network, inputs, places) / temperature, targets, reduction="none")


def _has_plain_head(network: Any) -> bool:
    head = network.get_output_embeddings()
    return head is not None and type(head).forward is nn.Linear.forward and _has_plain_logits(network.config)


def _has_plain_logits(config: Any) -> bool:
    text = config.get_text_config()
    return {config.model_type, text.model_type} <= _PLAIN_LOGITS and not getattr(text, "final_logit_softcapping", None)


def _logits(network: Any, inputs: dict[str, Any], places: Places) -> Tensor:
    if (head := network.get_output_embeddings()) is None:
        logits: Tensor = network(**inputs).logits[places]
        return logits.float()
    whole = head.forward
    with overriding(head, "forward", lambda states: whole(states[places][None])):
        logits = network(**inputs).logits[0]
    return logits.float()


def _in_head(network: Any, inputs: dict[str, Any], places: Places, function: Any, *arguments: Any) -> Tensor:
    """Apply `function` in the last layer's own call, where FSDP has gathered its weight."""
    head = network.get_output_embeddings()

    def forward(states: Tensor) -> Any:
        kind = states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
        values = function.apply(states[places], head.weight, head.bias, *arguments, dtype, torch.is_grad_enabled())
        return values.view(1, -1, 1)

    with overriding(head, "forward", forward):
        result: Tensor = network(**inputs).logits.flatten()
    return result


def _chunks(states: Tensor, weight: Tensor) -> Iterator[slice]:
    most = _LOGITS_AT_ONCE * (1 if states.is_cpu else _MORE_ON_A_GPU)
    count = -(-len(states) * len(weight) // most)
    step = max(1, -(-len(states) // max(1, count)))
    return (slice(start, start + step) for start in range(0, len(states), step))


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
        loss = states.new_zeros((), dtype=torch.float32)
        for chunk in _chunks(states, weight):
            own, wanted = states[chunk].to(dtype), targets[chunk, None]
            is_scored, wanted = wanted != UNSCORED, wanted.clamp(min=0)
            logs = nn.functional.linear(own, matrix, shift).log_softmax(1, dtype=torch.float32)
            loss -= (logs.gather(1, wanted) * is_scored).sum()
            if all(gradient is None for gradient in gradients):
                continue
            errors = _errors(logs, wanted[:, 0]).to(dtype)
            own = own * is_scored  # Masking the small tensors saves a pass over the errors.
            if of_states is not None:
                of_states[chunk] = (errors @ matrix) * is_scored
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


class _LinearLogProbs(torch.autograd.Function):
    """No logit is kept. Each token's weight in the loss is still unknown, so only the states' gradient can be prepared.

    That is all that a frozen layer needs. One that trains has its logits computed again in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        dtype: torch.dtype,
        trains: bool,
    ) -> Tensor:
        ctx.temperature, ctx.dtype, ctx.is_frozen = temperature, dtype, not any(ctx.needs_input_grad[1:3])
        values, matrix = states.new_empty(len(states), dtype=torch.float32), weight.to(dtype)
        slopes = torch.empty_like(states, dtype=torch.float32) if trains and ctx.is_frozen else None
        for chunk in _chunks(states, weight):
            logs = _log_softmax(states[chunk], matrix, bias, temperature)
            values[chunk] = logs.gather(1, targets[chunk, None])[:, 0]
            if slopes is not None:
                slopes[chunk] = _errors(logs, targets[chunk]).to(dtype) @ matrix
        ctx.save_for_backward(*((slopes,) if ctx.is_frozen else (states, weight, bias, targets)))
        return values

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        scales, rest = scales[:, None] / -ctx.temperature, (None,) * 4
        if ctx.is_frozen:
            return ctx.saved_tensors[0] * scales, None, None, *rest
        states, weight, bias, targets = ctx.saved_tensors
        of_states, of_weight = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (states, weight))
        of_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        matrix = weight.to(ctx.dtype)
        for chunk in _chunks(states, weight):
            errors = _errors(_log_softmax(states[chunk], matrix, bias, ctx.temperature), targets[chunk]).to(ctx.dtype)
            scaled = (states[chunk] * scales[chunk]).to(ctx.dtype)
            of_states[chunk] = (errors @ matrix) * scales[chunk]
            if ctx.dtype == torch.float32:
                of_weight.addmm_(errors.T, scaled)
            else:
                of_weight += errors.T @ scaled
            if of_bias is not None:
                of_bias += (errors * scales[chunk]).sum(0)
        return of_states, of_weight, of_bias, *rest


def _log_softmax(states: Tensor, matrix: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    logits = nn.functional.linear(states.to(matrix.dtype), matrix, None if bias is None else bias.to(matrix.dtype))
    if temperature != 1:
        logits = logits.float().div_(temperature)
    return logits.log_softmax(1, dtype=torch.float32)


def _errors(logs: Tensor, targets: Tensor) -> Tensor:
    """Turn log-probabilities, in place, into the cross-entropy's gradient by the logits."""
    # With a tensor to add, a deterministic run would sort the places first, though each row has only one.
    return logs.exp_().scatter_(1, targets[:, None], -1, reduce="add")
