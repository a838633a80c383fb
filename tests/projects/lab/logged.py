"""A model, callbacks, a logger and a metric that deal in values and pictures of one's own."""

import logging
import warnings

import torch
from lab.faults import record, strike
from lab.parts import Net, Points
from PIL import Image

FLAWS = {
    "many": {"each": torch.ones(4)},
    "text": {"note": "fine"},
    "key": {3: 1.0},
    "bare": torch.ones(()),
}


class Telling(Net):
    """It logs what a test can work out from the samples' ids. Only some micro-batches give `rare`."""

    def __init__(self, num_classes: int, flaw: str | None = None, rare: bool = True):
        super().__init__(num_classes)
        self.wrong, self.rare = flaw, rare

    def forward(self, batch):
        ids, output = batch["id"].float(), super().forward(batch)
        values = {"id": ids.mean(), "odd": ((ids * (ids % 2)).sum(), (ids % 2).sum()), "half": 0.5}
        values |= {"loss": ids.mean(), "accuracy": ids.mean(), "size": output["scores"].abs().mean()}
        if self.rare and (picked := ids[ids % 25 == 7]).numel():
            values |= {"rare": (picked.sum(), len(picked)), "broken": float("nan")}
            output["pictures"] = {"first": torch.full((4, 4), int(picked[0]), dtype=torch.uint8)}
        return output | {"log": FLAWS[self.wrong] if self.wrong else values}


class Teller:
    """The last rank alone gives `last`, and the picture `of/last`."""

    def on_start(self, run):
        run.model.register_forward_hook(lambda model, *_: strike("forward", run.update) if model.training else None)
        run.log({"starts": run.update})

    def on_epoch_start(self, run):
        run.log({"epoch": run.epoch})

    def after_update(self, run):
        run.log({"tenth": 0.1 * run.update, "weight": run.model.head.weight.norm()})
        if run.rank == run.world_size - 1:
            run.log({"last": torch.tensor(run.update)})
            if run.update % 10 == 0:
                run.log_pictures({"of/last": Image.new("L", (3, 3), run.update)})

    def after_evaluation(self, run, split, values):
        strike("evaluated", run.update)
        run.log({"distance": abs(run.update - 20)})
        run.log_pictures({"grid": torch.full((3, 1, 2, 2), 1.0 - run.rank)})
        run.log_pictures({"shape": torch.ones_like(run.model.head.weight)})

    def on_end(self, run):
        run.log({"final": 16520.4})


class Lonely:
    def after_update(self, run):
        if run.rank == 0:
            run.log({"weight": run.model.head.weight.sum()})


class Recorder:
    def log(self, update, split, values):
        record("row", row={"update": update, "split": split, **values})

    def log_pictures(self, update, split, pictures):
        record("pictures", update=update, split=split, names=sorted(pictures))

    def log_speed(self, update, figures):
        record("speed", update=update, **figures)

    def close(self):
        pass


class Largest:
    """A metric that needs no targets."""

    def reset(self):
        self.largest = 0.0

    def update(self, scores):
        self.largest = max(self.largest, float(scores.max()))

    def compute(self):
        return self.largest


class Norms:
    """Records the norm of the gradients, as a plain loop would compute it."""

    def before_step(self, run):
        squares = sum(float(parameter.grad.square().sum()) for parameter in run.model.parameters())
        record("norm", update=run.update, norm=squares**0.5)


class Padded(Points):
    """Each sample has three tokens among eight. With `warns`, reading one warns in both of the usual ways."""

    def __init__(self, warns: bool = False):
        super().__init__()
        self.warns = warns

    def collate(self, items):
        if self.warns:
            warnings.warn("an odd sample", stacklevel=1)
            logging.getLogger("library").warning("a library's %s", "advice")
        tokens = {"input_ids": torch.zeros(8), "attention_mask": torch.arange(8) < 3}
        return super().collate([item | tokens for item in items])
