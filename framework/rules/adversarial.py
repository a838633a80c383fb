"""A generator and a discriminator, trained in turn."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch, Output, Step
from framework.errors import SettingError, abridge, suggest
from framework.evaluation.pictures import as_images

_PLAYERS = ("discriminator", "generator")  # The model's submodules, and the phases.


class Adversarial:
    """Trains a GAN. Each update trains `model.discriminator`, and some then train `model.generator`.

    Args:
        latent_size: The size or shape of the noise that the generator gets.
        n_critic: The generator is trained once in this many updates.
        gradient_penalty: The weight of the gradient penalty of WGAN-GP.
        real_key: The entry of the batch that holds the real samples. By default it is the image, or the first input.
        condition_key: An entry of the batch that both networks get as a second argument.
        discriminator_losses: The names of the losses that train the discriminator.
        generator_losses: The names of the losses that train the generator.
    """

    draws_noise = graph_safe = runs_in_bf16 = True

    def __init__(
        self,
        latent_size: PositiveInt | list[PositiveInt],
        n_critic: PositiveInt = 1,
        gradient_penalty: NonNegativeFloat = 0.0,
        real_key: str | None = None,
        condition_key: str | None = None,
        discriminator_losses: Sequence[str] = ("discriminator",),
        generator_losses: Sequence[str] = ("generator",),
    ) -> None:
        self._latent_shape = [latent_size] if isinstance(latent_size, int) else latent_size
        self._n_critic, self._gradient_penalty = n_critic, gradient_penalty
        self._real_key, self._condition_key = real_key, condition_key
        self._losses = {"discriminator": discriminator_losses, "generator": generator_losses}
        self.second_order = ["discriminator"] if gradient_penalty else []
        self._optimizers: dict[str, list[str]] = {}

    def update(self, step: Step) -> None:
        self._optimizers = self._optimizers or self._find_optimizers(step)
        for phase in _PLAYERS:
            if phase == "discriminator" or step.number % self._n_critic == 0:
                step.backward(phase, self._losses[phase], self._optimizers[phase])
                for name in self._optimizers[phase]:
                    step.apply(name)

    def forward(self, model: Any, batch: Batch, phase: str) -> Output:
        real = _read(batch, self._real_key or (0 if 0 in batch else "image"), "real_key")
        condition = [_read(batch, self._condition_key, "condition_key")] if self._condition_key else []
        noise = torch.randn(len(real), *self._latent_shape, device=real.device)
        try:
            samples = model.generator(noise, *condition)
        except RuntimeError as error:
            error.add_note(f"The generator got noise of shape {list(noise.shape)}, from update_rule.latent_size.")
            raise
        if phase == "generator":
            return {"samples": samples, "fake_scores": model.discriminator(samples, *condition)}
        output = {"samples": samples, "real_scores": model.discriminator(real, *condition)}
        output["fake_scores"] = model.discriminator(samples.detach(), *condition)
        if self._gradient_penalty and phase == "discriminator":
            penalty = _gradient_penalty(model.discriminator, real, samples.detach(), condition)
            output["penalty"] = self._gradient_penalty * penalty
        return output

    def evaluate(self, model: Any, batch: Batch) -> Output:
        """Samples that are images are shown. Each evaluation draws the same noise, so they can be compared."""
        output = self.forward(model, batch, "evaluate")
        are_images = output["samples"].dim() == 4 and as_images(output["samples"]) is not None
        return {**output, "pictures": {"samples": output["samples"]}} if are_images else output

    def _find_optimizers(self, step: Step) -> dict[str, list[str]]:
        """Find each phase's optimizers by the parameters that they hold, so that their names cannot be mixed up."""
        if idle := [name for name in step.losses if not any(name in own for own in self._losses.values())]:
            remedy = "Add it to update_rule.generator_losses or discriminator_losses, or set it to null."
            raise SettingError(f"losses.{idle[0]}", f"neither phase of the adversarial rule minimises it. {remedy}")
        held = {
            name: {p for group in item.param_groups for p in group["params"]} for name, item in step.optimizers.items()
        }
        found = {}
        for player in _PLAYERS:
            module = getattr(step.model, player, None)
            if not isinstance(module, nn.Module):
                children = dict(step.model.named_children())
                raise SettingError(
                    "model", f"the adversarial rule needs a submodule '{player}', and it has {abridge(children)}."
                )
            found[player] = [
                name for name, parameters in held.items() if not parameters.isdisjoint(module.parameters())
            ]
        if set(found["generator"]) & set(found["discriminator"]):
            raise SettingError(
                "optimizers",
                "one optimizer holds both the generator and the discriminator. Give one its own, as in\n"
                "optimizers: {discriminator: {_target_: torch.optim.Adam, modules: [discriminator]}}",
            )
        return found


def _read(batch: Batch, key: str | int, setting: str) -> Any:
    if key not in batch:
        raise SettingError(f"update_rule.{setting}", f"the batch has no '{key}'. {suggest(str(key), batch)}")
    return batch[key]


def _gradient_penalty(discriminator: nn.Module, real: Tensor, fake: Tensor, condition: list[Any]) -> Tensor:
    """Return each sample's penalty, as in Gulrajani et al. (2017)."""
    mix = torch.rand(len(real), *[1] * (real.dim() - 1), device=real.device)
    between = (mix * real + (1 - mix) * fake).requires_grad_()
    (gradient,) = torch.autograd.grad(discriminator(between, *condition).sum(), between, create_graph=True)
    return (gradient.flatten(1).float().norm(dim=1) - 1).square()
