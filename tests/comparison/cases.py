"""Each case as a Lockstep config, and in a plain loop that uses nothing of the framework."""

import copy
import inspect
import json
from dataclasses import dataclass, field

import torch
from hydra.utils import instantiate
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader

import framework
from framework.config import projects
from tests.support import runs
from tests.training.plain_loop import key, seed

with projects.importable([runs.LAB]):
    from lab import kinds

EPOCHS, DECAY = 3, 0.45  # The decay reaches this after its warm-up, at update 7.
AVERAGED = [f"callbacks.average={{_target_:framework.training.EMA,decay:{DECAY}}}"]
STOP = "TERM:*:train:4"  # In the middle of the second epoch.


def optimizer(name, **arguments):
    return {"_target_": name if "." in name else f"torch.optim.{name}", "lr": 0.05, **arguments}


def scheduler(name, **arguments):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **arguments}


def stepped(name, **arguments):
    return scheduler(name, **({} if "metric" in arguments else {"interval": "update"}) | arguments)


@dataclass
class Case:
    model: str = "linear"
    dataset: str = "tensors"
    optimizer: dict = field(default_factory=lambda: optimizer("SGD", lr=0.1, momentum=0.9))
    scheduler: dict | None = None
    clip_norm: float | None = None
    drop_last: bool = False


OPTIMIZERS = [
    name for name in torch.optim.__all__ if inspect.isclass(getattr(torch.optim, name)) and name != "Optimizer"
]
_SLOWLY = {"_target_": "lab.kinds.slowly", "_partial_": True}
_TWO = [scheduler("LinearLR", total_iters=3), scheduler("ExponentialLR", gamma=0.8)]
SCHEDULERS = {
    "LambdaLR": {"lr_lambda": _SLOWLY},
    "MultiplicativeLR": {"lr_lambda": _SLOWLY},
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "MultiStepLR": {"milestones": [2, 6], "gamma": 0.5},
    "ConstantLR": {},
    "LinearLR": {},
    "ExponentialLR": {"gamma": 0.5, "interval": "epoch"},
    "SequentialLR": {"schedulers": _TWO, "milestones": [3]},
    "ChainedScheduler": {"schedulers": _TWO},
    "CosineAnnealingLR": {"T_max": 9},
    "ReduceLROnPlateau": {"patience": 0, "threshold": 0.2, "metric": "accuracy"},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 3, "mode": "triangular2"},
    "CosineAnnealingWarmRestarts": {"T_0": 3, "T_mult": 2},
    "OneCycleLR": {"max_lr": 0.2, "epochs": 5, "steps_per_epoch": 3},
    "PolynomialLR": {"total_iters": 7, "power": 2},
}
assert {*SCHEDULERS, "LRScheduler"} == set(lr_scheduler.__all__)

CASES = {
    **{name: Case(model=name) for name in kinds.MODELS},
    **{name: Case(dataset=name) for name in kinds.DATASETS},
    **{name: Case(optimizer=optimizer(name)) for name in OPTIMIZERS},
    **{name: Case(scheduler=stepped(name, **arguments)) for name, arguments in SCHEDULERS.items()},
    "LBFGS": Case(optimizer=optimizer("LBFGS", max_iter=2, history_size=2)),
    "Muon": Case(model="no_biases", optimizer=optimizer("Muon")),
    "two_modes": Case(optimizer=optimizer("lab.kinds.TwoModes", lr=0.3)),
    "scalar_clipped": Case(model="scalar", optimizer=optimizer("AdamW"), clip_norm=0.1),
    "sparse_clipped": Case(model="sparse", optimizer=optimizer("Adagrad"), clip_norm=0.1),
    "drop_last": Case(drop_last=True),
    "stream_drop_last": Case(dataset="stream", drop_last=True),
}


def write_config(name, folder):
    case, path = CASES[name], folder / f"{name}.yaml"
    train = {"_target_": "lab.kinds.dataset", "name": case.dataset, "folder": str(folder)}
    training = {"batch_size": 8, "max_epochs": EPOCHS, "sampling": "sequential", "device": "cpu"}
    config = {
        "dataset": {"_target_": "framework.data.Splits", "train": train, "val": {"_target_": "lab.kinds.held_out"}},
        "model": {"_target_": "lab.kinds.model", "name": case.model},
        "optimizer": case.optimizer,
        "scheduler": case.scheduler,
        "callbacks": {"stop": {"_target_": "lab.kinds.Stop"}},
        "loggers": {"tensorboard": None},
        "training": training | {"clip_norm": case.clip_norm, "drop_last": case.drop_last},
        "env": {"user_dir": str(runs.LAB)},
    }
    if name == "SparseAdam":  # It takes only the embedding.
        config |= {"model": {"_target_": "lab.kinds.model", "name": "sparse"}, "optimizer": optimizer("Adam")}
        config["optimizers"] = {"words": case.optimizer | {"modules": "words"}}
    path.write_text(json.dumps(config))
    return str(path)


def _build(name):
    case, model = CASES[name], kinds.model("sparse" if name == "SparseAdam" else CASES[name].model)
    if name == "SparseAdam":
        dense = [*model.first.parameters(), *model.last.parameters()]
        return model, [torch.optim.Adam(dense, 0.05), torch.optim.SparseAdam(model.words.parameters(), 0.05)], None
    kind = kinds.TwoModes if name == "two_modes" else getattr(torch.optim, case.optimizer["_target_"].split(".")[-1])
    first = kind(model.parameters(), **{key: value for key, value in case.optimizer.items() if key != "_target_"})

    def schedule(spec):
        arguments = {key: value for key, value in spec.items() if key not in ("interval", "metric", "schedulers")}
        more = {"schedulers": list(map(schedule, spec["schedulers"]))} if "schedulers" in spec else {}
        more |= {"mode": "max"} if "metric" in spec else {}
        if "lr_lambda" in arguments:
            more["lr_lambda"] = arguments.pop("lr_lambda") and kinds.slowly
        return instantiate(arguments, _partial_=True, _convert_="all")(optimizer=first, **more)

    return model, [first], case.scheduler and schedule(case.scheduler)


def _clip(parameters, limit):
    """torch's own takes no sparse gradient."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.stack([gradient.to_dense().norm() for gradient in gradients]).norm()
    for gradient in gradients:
        gradient.mul_((limit / (norm + 1e-6)).clamp(max=1))


def train_plainly(name, folder, averaged):
    """The model that results, and the validation loss after each epoch."""
    case, (model, optimizers, schedule) = CASES[name], _build(name)
    data, (held_x, held_y), losses = kinds.dataset(case.dataset, folder), kinds.held_out().tensors, []
    modes = {module: module.training for module in model.modules()}
    if "lazy" in case.model:
        seed(key(0, "forward", 1, 0))
        model.eval()(held_x)
    steady = [name for name, value in model.state_dict().items() if _has_average(value)]
    steady = [name for name in steady if "spectral" not in case.model or not name.endswith(("_u", "_v"))]
    average = {name: _wide(model.state_dict()[name]).clone() for name in steady}
    update = 0
    for epoch in range(EPOCHS):
        for module, mode in modes.items():
            module.train(mode)
        getattr(optimizers[0], "train", int)()
        getattr(data, "set_epoch", int)(epoch)
        for x, y in DataLoader(data, 8, drop_last=case.drop_last):

            def closure(x=x, y=y):
                model.zero_grad()
                (loss := nn.functional.cross_entropy(model(x), y)).backward()
                case.clip_norm and _clip(model.parameters(), case.clip_norm)
                return loss

            if name != "LBFGS":
                closure()
            for each in optimizers:
                each.step(*[closure] * (name == "LBFGS"))
            update += 1
            decay = min(DECAY, (1 + update) / (10 + update))
            for part, value in average.items():
                average[part] = decay * value + (1 - decay) * _wide(model.state_dict()[part])
            if schedule and case.scheduler.get("interval") == "update":
                schedule.step()
        getattr(optimizers[0], "eval", int)()
        result = kinds.model("sparse" if name == "SparseAdam" else case.model) if averaged else model
        if averaged:
            result.load_state_dict(copy.deepcopy(model.state_dict()) | average)
        with torch.no_grad():
            scores = result.eval()(held_x)
        losses.append(nn.functional.cross_entropy(scores, held_y).item())
        if schedule and case.scheduler.get("interval") != "update":
            schedule.step(*[(scores.argmax(1) == held_y).double().mean()] * ("metric" in case.scheduler))
    return result, losses


def _has_average(value):
    is_dense = torch.is_tensor(value) and not value.is_sparse
    return is_dense and (value.is_floating_point() or value.is_complex()) and value.isfinite().all()


def _wide(tensor):
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def assert_agrees(name, folder, run, averaged, tolerance=1e-5):
    """In weights, buffers, each epoch's validation loss, and the exported model's outputs."""
    theirs, losses = train_plainly(name, folder, averaged)
    ours, close = framework.load_model(run, trust=True).module, {"atol": tolerance, "rtol": 0}
    ours(kinds.held_out().tensors[0])  # As the plain loop's last evaluation has, which max_norm shows in the weights.
    assert_close(dict(ours.state_dict()), dict(theirs.state_dict()), **close)
    assert_close([line["loss"] for line in runs.history(run) if line["split"] == "val"], losses, **close)
    with torch.no_grad():
        assert_close(ours(inputs := kinds.points(7, seed=3)[0]), theirs(inputs), **close)
