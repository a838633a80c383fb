"""GRPO's update. It uses only what a rule of one's own can use."""

from typing import Any

import torch
from torch import nn

from framework.contracts import Batch, Output, Rollout
from framework.errors import SettingError
from framework.tasks.grpo.loss import GRPOLoss
from framework.tasks.language.log_probs import log_probs


class GRPO:
    """Samples a group of completions for each prompt, and gives `GRPOLoss` their advantages and log-probabilities."""

    needs_rewards = runs_in_bf16 = without_dropout = True
    cpu_micro_batch_size = 1  # A group keeps a CPU busy.
    starting_rate_factor = 0.05  # At the rates of supervised training, a policy collapses.

    def roll_out(self, rollout: Rollout) -> Batch:
        loss, temperature = _loss_of(rollout), rollout.generation["temperature"]
        groups, rollout.steps = rollout.generate(), loss.num_iterations
        advantages = [loss.advantages([own.reward for own in group]) for group in groups]
        counted = [
            (own, advantage)
            for group, its in zip(groups, advantages, strict=True)
            for own, advantage in zip(group, its, strict=True)
            if not (own.is_cut_off and loss.mask_truncated_completions)
        ]
        # A completion with no advantage has no gradient, so it is only counted. But every worker needs some pass.
        trained = [(own, advantage) for own, advantage in counted if advantage or loss.beta]
        completions, weights = zip(*(trained or [(groups[0][0], 0.0)]), strict=True)
        batch = rollout.collate(completions)
        batch["advantages"] = torch.tensor(weights, dtype=torch.float32)
        batch["loss_mask"] = (batch["targets"] >= 0) & bool(trained)
        batch["num_tokens"] = sum(own.length for own, _ in counted)
        batch["temperature"], batch["tied_groups"] = temperature, (sum(not any(own) for own in advantages), len(groups))
        if loss.num_iterations > 1:
            batch["old_log_probs"] = log_probs(rollout.model, batch, temperature).tokens
        if loss.reference is not None:
            with loss.reference.applied(rollout.model):
                batch["reference_log_probs"] = log_probs(rollout.model, batch, temperature).tokens
        return batch

    def forward(self, model: nn.Module, batch: Batch, phase: str) -> Output:
        logged: dict[str, Any] = {"tied_share": batch["tied_groups"]}
        return {"log_probs": log_probs(model, batch, batch["temperature"]).tokens, "log": logged}


def _loss_of(rollout: Rollout) -> GRPOLoss:
    losses = [loss for loss in rollout.losses.values() if isinstance(loss, GRPOLoss)]
    if len(losses) != 1:
        raise SettingError("losses", f"the rule GRPO needs one framework.losses.GRPOLoss, and there are {len(losses)}.")
    if rollout.generation["num_completions"] < 2:
        raise SettingError(
            "generation.num_completions", "GRPO compares a prompt's completions, so it needs at least 2."
        )
    return losses[0]
