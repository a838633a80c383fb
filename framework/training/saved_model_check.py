"""Whether `model/` will be the model that was trained.

`model/` is the constructor's work with the state dict loaded into it. So whatever else training has changed is put back
for one forward pass, in the model itself, and the outputs are compared. A model that has changed nothing else, as most
have not, makes no pass at all.
"""

import torch
from torch import Tensor, nn

from framework.checkpoint.extra_state import unsavable_type
from framework.contracts import implements
from framework.data.loading.batches import MicroBatch
from framework.distributed.backends.base import Backend
from framework.errors import SettingError, abridge
from framework.step.forward import without_gradients
from framework.step.train_module import TrainModule
from framework.step.transfer import tensors_in, to_device
from framework.training.attributes import Attributes, Changes, buffers_of, unsaved_buffers
from framework.utils.process_state import evaluating, restoring_randomness
from framework.utils.seeding import seed_all

_TOLERANCE = 1e-5  # This is a share of an output's norm.


class SavedModelCheck:
    def __init__(self, train_module: TrainModule, attributes: Attributes, backend: Backend) -> None:
        self._root, self._model = train_module, train_module.model
        self._attributes, self._world = attributes, backend.world
        self._tensors, self._empty = _tensor_names(self._model), _empty_names(self._model)
        self._kinds = {name: type(module) for name, module in self._model.named_modules()}

    def __call__(self, micro_batch: MicroBatch | None) -> None:
        """Every rank calls this: before the first update, and then with a micro-batch of the latest one."""
        self._refuse_unsavable_extra_state()
        self._refuse_other_tensors()
        self._refuse_other_layers()
        self._refuse_left_out_parameters()
        if micro_batch is None:
            return
        changes = self._attributes.changes()
        # A forward pass may hold collectives, so all ranks make the same passes.
        if not any(self._world.coordinator.gather("unsaved changes", bool(changes))):
            return
        if self._outputs_depend_on(changes, micro_batch):
            names = [f"{module}.{key}".lstrip(".") for module, keys in changes.items() for key in keys]
            raise SettingError(
                "model",
                f"training has changed {abridge(names, 4)}, which the state dict leaves out, so model/ would give "
                "other outputs.\nKeep it in a persistent buffer, with register_buffer, or in get_extra_state().",
            )

    def _refuse_unsavable_extra_state(self) -> None:
        for key, part in (("model", self._model), ("losses", self._root.losses)):
            for module in part.modules():
                if implements(module, "get_extra_state") and (kind := unsavable_type(module.get_extra_state())):
                    raise SettingError(
                        key,
                        f"{type(module).__name__}.get_extra_state() gives a {kind}, which model/ cannot hold without "
                        "pickle. Return tensors, arrays, numbers and text, in lists and dicts.",
                    )

    def _refuse_other_tensors(self) -> None:
        now = _tensor_names(self._model)
        if odd := sorted((now - self._tensors - self._empty) | (self._tensors - now)):
            raise SettingError(
                "model",
                f"training has added or removed {abridge(odd, 4)}, so the saved weights would not fit the model that "
                "the constructor builds. Make that change in the constructor.",
            )

    def _refuse_other_layers(self) -> None:
        for name, module in self._model.named_modules():
            if not isinstance(module, self._kinds.get(name, nn.Module)):
                raise SettingError(
                    "model",
                    f"training has replaced {name} by a {type(module).__name__}, and model/ would have the "
                    f"constructor's {self._kinds[name].__name__}. Make that change in the constructor.",
                )

    def _refuse_left_out_parameters(self) -> None:
        """A state dict may rename, split or join its entries, so those with no namesake are compared by their size."""
        saved = {name: item for name, item in self._model.state_dict(keep_vars=True).items() if torch.is_tensor(item)}
        own = dict(self._model.named_parameters(remove_duplicate=False))
        covered = {id(own[name]) for name in saved if name in own} | set(map(id, saved.values()))
        left_out = {name: p for name, p in self._model.named_parameters() if p.requires_grad and id(p) not in covered}
        known = set(map(id, own.values()))
        renamed = [item for name, item in saved.items() if name not in self._tensors and id(item) not in known]
        if sum(item.numel() for item in left_out.values()) > sum(item.numel() for item in renamed):
            raise SettingError(
                "model",
                f"its state_dict() leaves out {abridge(left_out, 4)}, which is trained, so model/ would lack it. "
                "Save it, or freeze it with requires_grad_(False).",
            )

    def _outputs_depend_on(self, changes: Changes, micro_batch: MicroBatch) -> bool:
        trained, again = self._outputs(micro_batch, {}), self._outputs(micro_batch, {})
        try:
            as_saved = self._outputs(micro_batch, changes)
        except (TypeError, AttributeError, LookupError, ValueError, ArithmeticError, AssertionError):
            return True  # It cannot even run without them.
        if [item.shape for item in trained] != [item.shape for item in as_saved]:
            return True
        # A GPU's kernels may round otherwise from one pass to the next.
        return any(
            bool((theirs - own).norm() > _TOLERANCE * own.norm() + 10 * (repeated - own).norm())
            for own, repeated, theirs in zip(trained, again, as_saved, strict=True)
        )

    def _outputs(self, micro_batch: MicroBatch, undone: Changes) -> list[Tensor]:
        device, attributes = self._world.device, self._attributes
        with restoring_randomness(), attributes.leaving_no_trace():
            if undone:
                holders = [module for module in self._model.modules() if implements(module, "get_extra_state")]
                extra = [module.get_extra_state() for module in holders]
                attributes.undo(undone)
                for module, state in zip(holders, extra, strict=True):
                    module.set_extra_state(state)
            with evaluating(self._root):
                seed_all(0, device)
                batch, samples = to_device(micro_batch.batch, device), len(micro_batch.indices)
                output, _ = without_gradients(lambda: self._root(batch, device.type, samples, scored=False))
        return [(item.abs() if item.is_complex() else item).float().nan_to_num(0, 0, 0) for item in tensors_in(output)]


def _tensor_names(model: nn.Module) -> set[str]:
    """Return the names of the parameters and the persistent buffers."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = module.named_buffers(prefix, recurse=False, remove_duplicate=False)
        names |= {name for name, _ in own if name.rpartition(".")[2] not in unsaved_buffers(module)}
    return names


def _empty_names(model: nn.Module) -> set[str]:
    """Attributes and buffers that are None. Loading fills them, if a forward pass has made buffers of them."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules(remove_duplicate=False)
        for holder in (vars(type(module)), vars(module), buffers_of(module))
        for name, value in holder.items()
        if value is None
    }
