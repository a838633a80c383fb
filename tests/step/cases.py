"""The overrides that the tests on one process and on several share."""

from tests.support.runs import LAB

PLAIN = str(LAB / "configs" / "plain.yaml")
VALUES = ["dataset.train.task=values", "dataset.val.task=values"]
MSE = [*VALUES, "losses.fit._target_=torch.nn.MSELoss", "metrics.accuracy=null"]
WITNESS = "callbacks.witness._target_=lab.faults.Striker"


def items(form):
    return [f"dataset.{part}={{_target_:lab.plain.items,part:{part},form:{form}}}" for part in ("train", "val")]


OWN_LOSS = [
    *items("dicts"),
    "model._target_=lab.plain.OwnLoss",
    "losses.fit={_target_:framework.losses.ModelLoss,reduction:mean,count_key:scored}",
]
HEAD = [
    "optimizers.head={_target_:torch.optim.Adam,modules:head,lr:0.05,clip_norm:0.1}",
    "optimizers.head.scheduler={_target_:torch.optim.lr_scheduler.StepLR,step_size:5,gamma:0.5,interval:update}",
]
ALTERNATING = [*HEAD, "update_rule._target_=lab.rules.Alternating", WITNESS]
CALIBRATED = ["update_rule._target_=lab.rules.Calibrated"]
IN_ORDER = ["training.sampling=sequential", "loggers=null"]
GAN = [*IN_ORDER, "training.max_updates=24"]
DISTILLATION = [*IN_ORDER, "training.max_updates=24", "scheduler=null", "optimizer={_target_:torch.optim.SGD,lr:0.1}"]
