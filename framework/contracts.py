"""What users implement. Lockstep looks methods up by name, so a class need not inherit from these."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image
    from torch import Tensor, nn
    from torch.optim import Optimizer

# Of an item that is a tuple, the last element is under "targets", and the others are under 0, 1, ...
Batch = Mapping[Any, Any]
Output = Mapping[str, Any]
Sample = dict[str, Any]  # The values of a task's columns, by name.
Columns = Mapping[str, Any]  # By name, a list or a tensor with one entry for each sample.
ColumnKind = Literal["text", "value", "json", "image", "images", "audio", "video", "file"]


class Loss(Protocol):
    """A loss is a `torch.nn.Module`. Lockstep divides its sums by its counts, both taken over the whole update."""

    def forward(self, output: Output, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """Return the sum over a micro-batch, or several sums by name."""

    def count(self, batch: Batch) -> Tensor | float | None:
        """Return what that sum is divided by. Without this method, or with None, it is the number of samples.

        An update whose count is 0 teaches nothing, unless the loss has `learns_without_targets = True`. Its sum is then
        divided by 1.
        """


class Metric(Protocol):
    """A metric sees a whole split, in order, on rank 0. Early stopping reads its attribute `higher_is_better`."""

    def update(self, output: Any, targets: Any) -> None:
        """Count one micro-batch. A metric that needs no targets takes `output` alone."""

    def compute(self) -> Any:
        """Return a number, or several by name."""

    def reset(self) -> None:
        """Forget all that was counted."""

    def state(self) -> Any:
        """Return what `update` has kept. With this optional method and `merge`, ranks send that in place of outputs."""

    def merge(self, state: Any) -> None:
        """Add the state of one micro-batch. They come in the split's order."""


class Logger(Protocol):
    """A logger gets a run's values, on rank 0. It needs `log` and `close`, and the other methods are optional."""

    def log(self, update: int, split: str, values: Mapping[str, Any]) -> None:
        """Record the values of one line of `metrics.jsonl`."""

    def log_pictures(self, update: int, split: str, pictures: Mapping[str, Image]) -> None:
        """Record the pictures of `run.log_pictures`, or of an evaluation."""

    def log_speed(self, update: int, figures: Mapping[str, float]) -> None:
        """Record the figures of one line of `speed.jsonl`."""

    def log_texts(self, update: int, split: str, texts: Sequence[Mapping[str, Any]]) -> None:
        """Record a few texts that an evaluation or an update has generated, with `prompt`, `text` and `references`."""

    def close(self) -> None:
        """Finish writing, since the run has ended."""


@dataclass
class RunState:
    """What every hook of a callback gets.

    Attributes:
        model: The model, with no wrapper around it.
        optimizer: The optimizer of the key `optimizer` or, where that is null, the first of `optimizers`.
        device: This worker's device.
        save_dir: The run folder.
        rank: This worker's number, counted from 0.
        world_size: The number of workers.
        total_updates: The length of the run, or None if a stream does not tell it.
        update: The update that is being made, or the last one made, counted from 1.
        epoch: The epoch of that update, counted from 0.
        optimizers: All optimizers by name. That of the key `optimizer` has the name `default`.
        stepping: In `before_step`, the name of the optimizer that is about to step.
        rule: The update rule, if the run has one.
    """

    model: nn.Module
    optimizer: Optimizer
    device: torch.device
    save_dir: Path
    rank: int
    world_size: int
    total_updates: int | None
    coordinator: Any  # Lockstep's own link between the ranks. A callback uses `barrier` and `request_stop`.
    logged: Any  # It keeps what `log` and `log_pictures` are given.
    update: int = 0
    epoch: int = 0
    _batches: list[Batch] | Callable[[], list[Batch]] = field(default_factory=list)
    stop_requested: bool = False
    optimizers: Mapping[str, Optimizer] = field(default_factory=dict)
    stepping: str = "default"
    rule: Any = None

    @property
    def batches(self) -> list[Batch]:
        """Return this rank's micro-batches of that update. Images come back from the device only when asked for."""
        if callable(self._batches):
            self._batches = self._batches()
        return self._batches

    @batches.setter
    def batches(self, batches: list[Batch] | Callable[[], list[Batch]]) -> None:
        self._batches = batches

    def log(self, values: Mapping[str, Any]) -> None:
        """Add values to the next training line or, in `after_evaluation`, to the line of that evaluation.

        Args:
            values: Numbers, or tensors of one number, by name. Each is averaged over the ranks that give it, and then
                over the updates since the line before.
        """
        self.logged.add_values(self.update, values)

    def log_pictures(self, pictures: Mapping[str, Any]) -> None:
        """Keep pictures in the run's folder, and show them in each logger and in the report.

        Args:
            pictures: By name, PIL images, matplotlib figures, or tensors of shape [H, W], [C, H, W] or [N, C, H, W].
                If several ranks give one name, the lowest rank's picture is kept.
        """
        self.logged.add_pictures(self.update, pictures)

    def request_stop(self) -> None:
        """End training after this update, on every rank. One rank's request is enough."""
        self.stop_requested = True

    def barrier(self, name: str) -> None:
        """Wait until every rank has reached the barrier of this name."""
        self.coordinator.barrier(name)

    def gather(self, name: str, value: Any) -> list[Any]:
        """Wait for every rank, as `barrier` does, and return their values in the order of the ranks.

        Args:
            name: The name of this meeting, which an error shows if a rank never comes.
            value: This rank's value. It must be small, and made of what JSON can hold.
        """
        return list(self.coordinator.gather(name, value))


class Callback(Protocol):
    """A callback's hooks are optional, and run on every rank. `state_dict` and `load_state_dict` let it resume."""

    def on_start(self, run: RunState) -> None:
        """This runs at each start, after `load_state_dict`."""

    def on_epoch_start(self, run: RunState) -> None:
        """This runs before an epoch's first update. A resume in mid-epoch does not call it again."""

    def before_step(self, run: RunState) -> None:
        """This runs before each optimizer's step, with its gradients summed, unscaled and clipped."""

    def after_update(self, run: RunState) -> None:
        """This runs after the optimizers' steps, and before the schedulers'."""

    def on_epoch_end(self, run: RunState) -> None:
        """This runs after an epoch's last update, and before its evaluation."""

    def after_evaluation(self, run: RunState, split: str, values: Mapping[str, Any]) -> None:
        """This runs after each evaluation, with the values that it measured."""

    def after_epoch(self, run: RunState) -> None:
        """This runs after an epoch and its evaluation. What it gives `run.log` has its own line, named `epoch`."""

    def on_end(self, run: RunState) -> None:
        """This runs after the last evaluation of a run that finishes."""


class Step(Protocol):
    """What an update rule drives. Each call covers all micro-batches of the update, on all ranks.

    Attributes:
        number: The update's number, counted from 1.
        model: The model.
        losses: The names of the losses.
        optimizers: The optimizers by name.
    """

    number: int
    model: nn.Module
    losses: Sequence[str]
    optimizers: Mapping[str, Optimizer]

    def backward(
        self, phase: str = "default", losses: Collection[str] | None = None, optimizers: Collection[str] | None = None
    ) -> None:
        """Replace all gradients by those of `losses`, for the parameters of `optimizers`. None means all."""

    def apply(self, optimizer: str = "default") -> None:
        """Clip that optimizer's gradients, and step it."""


class Reward(Protocol):
    """An entry of `rewards` scores generated texts. It is a function of `texts` and `rows`, or an object like this."""

    def __call__(self, texts: list[str], rows: list[Sample]) -> Sequence[float]:
        """Return a finite number for each text. The texts answer one prompt, and `rows` has its row for each."""

    def check(self, row: Sample) -> None:
        """Raise `ValueError` for a row that cannot be scored. This optional method sees each row before training."""


@dataclass(frozen=True)
class Completion:
    """A text that the model has generated in an update.

    Attributes:
        text: The text, as a prediction would have it.
        length: The number of its tokens, with the one that ended it.
        is_cut_off: Whether it reached `generation.max_new_tokens` before its end.
        item: The prompt and the sampled tokens, in the form in which a loss is taken on them.
        reward: The weighted sum of the config's `rewards`, or 0 if there are none.
        rewards: Each of them by its name, without its weight.
    """

    text: str
    length: int
    is_cut_off: bool
    item: Mapping[str, Any]
    reward: float = 0.0
    rewards: Mapping[str, float] = field(default_factory=dict)


class Rollout(Protocol):
    """What an update rule's `roll_out` gets: one micro-batch of prompts, and the means to complete them.

    Attributes:
        model: The model, in evaluation mode. No gradients are recorded.
        losses: The losses by name.
        batch: The prompts. Its entry `row` has each one's columns.
        generation: The settings with which `generate` samples.
        steps: The number of optimizer steps that the update makes on its batches. It is 1 unless the rule sets it,
            which it must do alike for every micro-batch.
    """

    model: nn.Module
    losses: Mapping[str, nn.Module]
    batch: Batch
    generation: Mapping[str, Any]
    steps: int

    def generate(self, **changes: Any) -> list[list[Completion]]:
        """Return a group of scored completions for each prompt. `changes` replace settings of `generation`."""

    def collate(self, completions: Sequence[Completion]) -> dict[str, Any]:
        """Join completions into a batch on the model's device, in which their tokens are the scored ones."""


class UpdateRule(Protocol):
    """An update rule is a training step of your own. Each method is optional. With modules, it is an `nn.Module`."""

    def update(self, step: Step) -> None:
        """Make the same calls on every rank. The default is one `backward`, then `apply` for each optimizer."""

    def roll_out(self, rollout: Rollout) -> Batch:
        """Generate for one micro-batch of prompts, before the update's passes, and return the batch that they get."""

    def forward(self, model: Any, batch: Batch, phase: str) -> Output | Tensor:
        """Return what the losses read, for one micro-batch in training. The default calls the model."""

    def evaluate(self, model: Any, batch: Batch) -> Output | Tensor:
        """Return what the losses, metrics and predictions read in an evaluation. The default calls the model."""


@dataclass(frozen=True)
class Column:
    """One value of a task's samples: a column of its files, and an argument of `predict`.

    Args:
        kind: What the column holds, and so what the task gets. `text` is a string. `value` is one cell as the file
            has it, which in CSV is a string. `json` is a list, an object or a number, also where CSV holds it as text.
            `image` is an upright RGB picture of Pillow, and `images` a list of those. `audio`, `video` and `file` are
            a `Path` or a file's bytes.
        check: A function that takes the value and returns it in the form that the task wants. For a value that cannot
            be used it raises `ValueError`, which Lockstep reports with the file and line.
        target: Whether the column holds what is to be predicted. Such a column is absent at inference.
        max_value: For images of more than 8 bits, the value of white, such as 4095. By default it is 65535.
    """

    kind: ColumnKind
    check: Callable[[Any], Any] | None = None
    target: bool = False
    max_value: float | None = None


@dataclass(frozen=True)
class Review:
    """What the report says of one prediction.

    Args:
        error: How bad the prediction is. The report shows the samples with the highest errors.
        shown: The values that stand below the sample, by name.
        is_wrong: Whether to mark the sample as a mistake, by showing the second of those values in red.
        classes: The true and the predicted class names, from which the report counts precision and recall.
        numbers: By name, a true and a predicted number, which the report plots against each other.
    """

    error: float | None = None
    shown: Mapping[str, Any] = field(default_factory=dict)
    is_wrong: bool = False
    classes: tuple[Sequence[str], Sequence[str]] | None = None
    numbers: Mapping[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class MarkedText:
    """A text in which `lockstep inspect` and the report mark spans, such as entities or an answer.

    Args:
        text: The text, which is shown as it is.
        spans: Each span's start, end and label, so that `text[start:end]` is marked. Spans may overlap.
    """

    text: str
    spans: Sequence[tuple[int, int, str]] = ()


class Task(Protocol):
    """A kind of job: what its samples hold, how they become tensors, and what a prediction is.

    It needs `columns`, `encode` and `decode`, and all else is optional. It is saved with the model, so the same code
    serves training, `predict`, `infer`, the server, the report and the exports.
    """

    columns: Mapping[str, Column]  # A sample has a value for each of them.

    def encode(self, sample: Sample) -> Mapping[str, Any]:
        """Turn a sample into an item of tensors for the model and the loss. At inference, it has no targets."""

    def decode(self, output: Output, batch: Batch) -> Columns:
        """Turn the model's output into predictions: by name, a list or tensor with an entry for each `batch["id"]`."""

    def check(self, sample: Sample) -> None:
        """Raise `ValueError` for a row whose values do not fit each other. It runs once, before training."""

    def info(self, rows: Iterable[Sample]) -> Mapping[str, Any]:
        """Return values, such as `num_classes`, for the arguments that the model, losses and metrics omit.

        `rows` are the training rows, without their files. A trained run does not call this again: it passes these
        values to those arguments of the task's own constructor that have their names.
        """

    def augment(self, sample: Sample) -> Sample:
        """Change a training sample at random, such as a picture with its boxes. Draw from torch, NumPy or `random`."""

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        """Join items into a batch, as by padding them. The default stacks tensors and numbers, and lists the rest."""

    def truth(self, batch: Batch) -> Columns:
        """Return the right answers of a labelled batch, in the form of `decode`. Prediction files hold them too."""

    def review(self, row: Mapping[str, Any]) -> Review:
        """Judge one row of a prediction file, for the report. By default, the row's `loss` is its error."""

    def draw(self, sample: Sample, prediction: Mapping[str, Any] | None) -> Image:
        """Draw a sample with its prediction, for the loggers and the report. `lockstep inspect` has no prediction."""

    def mark(self, sample: Sample, prediction: Mapping[str, Any] | None) -> Mapping[str, MarkedText]:
        """Return a sample's texts by caption, for the report. `lockstep inspect` has no prediction."""

    def example(self, size: int) -> Sample:
        """Make up the inputs of a sample, to trace and check an export. Where inputs have a length, it is `size`.

        Columns of text, images, sound and video need no such method.
        """


class Tally(Protocol):
    """What an evaluation counts for the loggers' pictures, such as a confusion matrix."""

    def state(self, output: Output, batch: Batch, indices: Sequence[int]) -> Any:
        """Return what rank 0 needs of one micro-batch. `output` has `scores`, and the entries that metrics read."""

    def merge(self, state: Any) -> None:
        """Add the state of one micro-batch, on rank 0."""

    def pictures(self) -> Mapping[str, Image]:
        """Return the pictures of the whole split, by name."""


@dataclass(frozen=True)
class Draft:
    """An answer as far as it has been generated. Each later draft's text and reasoning must begin with these.

    Args:
        text: The answer so far, without any end that later tokens could change, such as half a character.
        reasoning: What the model has thought so far, if it thinks before it answers.
        prompt_tokens: The number of tokens in the prompt, if it is known.
        new_tokens: The number of tokens that have been generated, if it is known.
        finish_reason: In the last draft, `stop` if the model ended the text, and `length` if the limit did.
    """

    text: str
    reasoning: str = ""
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    finish_reason: Literal["stop", "length"] | None = None


class Listener(Protocol):
    """What a task's `stream` gives one sample's drafts to.

    Attributes:
        variant: Which of the prompt's sampled answers is wanted. That of `predict` is 0, and each other number draws
            another.
    """

    variant: int

    def hear(self, draft: Draft) -> bool:
        """Take a draft, and return whether the answer should go on."""


class AdvancedTask(Task, Protocol):
    """What else a task may define. Each of these replaces a default that suits most tasks."""

    # With `generates`, an evaluation makes a second pass whose batches have `generation`, the settings of that name.
    # Its predictions need a `text`, which metrics compare with the `references` of `truth`.
    generates: bool
    open_ended: bool  # Whether a generated text has no end to reach, so that being cut off is no fault.

    # Each of these columns of `decode` has a list of records for each sample. `run_type=predict` joins them in a JSON
    # file with the given ending, such as a benchmark's results file. They are no part of a prediction's row.
    # Where each sample has a dict in place of the list, the dicts join to one object.
    result_files: Mapping[str, str]

    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        """Turn a caller's inputs into a batch, in place of reading each column and then `encode` and `collate`."""

    def predict(self, model: Any, samples: Sequence[Mapping[str, Any]]) -> Columns:
        """Predict with a `TrainedModel`, as over tiles. The default decodes `model.run(model.batch(samples))`."""

    def stream(self, model: Any, samples: Sequence[Mapping[str, Any]], listeners: Sequence[Listener]) -> None:
        """Generate as `predict` does, and give each sample's listener drafts, of which the last has a `finish_reason`.

        The server's chat route calls this. The default gives one draft, with the `text` of `predict`.
        """

    def present(self, predictions: Columns, medium: Literal["csv", "terminal"]) -> Columns:
        """Return the predictions as a CSV file or `lockstep infer` should show them."""

    def read_file(self, path: Path) -> Iterable[tuple[Any, Mapping[str, Any]]]:
        """Yield the id and the inputs of each row, for `lockstep infer --file`."""

    def complete(
        self, run: Callable[[Batch], Output] | None, batches: Sequence[Batch], generation: Mapping[str, Any]
    ) -> list[list[Completion]]:
        """Return a group for each prompt of these batches, for `Rollout.generate`. `run` calls the model.

        Without `run`, make up the longest completions that there could be, for a trial of the memory.
        """

    def collate_completions(self, completions: Sequence[Completion], prompts: Batch) -> Batch:
        """Join completions of that batch of prompts, for `Rollout.collate`."""

    def tally(self) -> Tally:
        """Return a new tally, for one evaluation."""

    def check_model(self, model: nn.Module) -> None:
        """Raise `ConfigError` for a model that could not learn the task. It runs once the model is built."""

    def limit_requests(self, model: Any, max_tokens: int | None) -> Callable[[Mapping[str, Any]], None]:
        """Return a function that raises `DataError` for a sample that the server should not pass to the model."""

    def export(self, model: Any, format: str, folder: Path) -> str:
        """Write a `TrainedModel` into `folder`, and return a sentence on how it was checked.

        The default writes the formats `onnx` and `torch`.
        """


def methods_of(contract: type) -> tuple[str, ...]:
    return tuple(name for name, value in vars(contract).items() if callable(value) and not name.startswith("_"))


def declares(module: Any, name: str, method: str = "forward") -> bool:
    """Whether the attribute `name` is true. It describes `method`, so a subclass that overrides that loses it."""
    for holder in (module, *type(module).__mro__):
        if name in vars(holder):
            return bool(getattr(module, name))
        if holder is not module and method in vars(holder):
            break
    return False


def implements(owner: Any, name: str) -> bool:
    """A method that is only inherited from a contract, or from `nn.Module`, does not count."""
    method = getattr(owner, name, None)
    return callable(method) and getattr(method, "__module__", "") not in (__name__, "torch.nn.modules.module")
