"""The keys and types of a config. Their defaults and meanings are in configs/defaults.yaml."""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from framework.config.tree import COMPONENT_MAPS, COMPONENTS, dotted, error_at, is_component
from framework.errors import suggest


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Whole = Annotated[int, Field(ge=0), BeforeValidator(_no_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_no_boolean)]
Switch = Literal["auto", True, False]
Component = dict[str, Any]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class EarlyStop(Section):
    patience: Count | None
    metric: str
    mode: Literal["auto", "min", "max"]
    min_delta: Annotated[float, Field(ge=0)]


class Training(Section):
    seed: Whole
    batch_size: Count
    micro_batch_size: Count | Literal["auto"] | None
    max_updates: Count | None
    max_epochs: Count | None
    max_minutes: Amount | None
    sampling: Literal["shuffle", "sequential", "weighted", "balanced"]
    drop_last: bool
    sort_by_length: Switch
    fixed_shapes: Switch
    precompute_frozen: bool
    num_workers: Whole | Literal["auto"] | None  # null is auto.
    worker_start_method: Literal["fork", "spawn"] | None
    device: Literal["auto", "cpu", "cuda", "mps"]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    tf32: Literal["auto", True, False, "convolutions"]
    deterministic: Switch
    fixed_order: bool
    cpu_threads: Count | Literal["auto"]
    compile: Literal["auto", True, False, "layers", "max-autotune"]
    cuda_graph: Switch
    channels_last: Switch
    clip_norm: Amount | None
    sync_batchnorm: bool
    batchnorm_statistics: Literal["all_ranks", "rank_zero"]
    meta_init: bool
    log_interval: Count
    evaluation_interval: Count | None
    evaluate_at_start: bool
    checkpoint_interval: Count | None
    checkpoint_minutes: Amount | None
    early_stop: EarlyStop

    @property
    def known_micro_batch_size(self) -> int | None:
        """None stands for one micro-batch a rank, and so does `auto` until it is settled."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def compiles(self) -> bool:
        """`auto` does not count, since it compiles only where nothing speaks against it."""
        return self.compile not in ("auto", False)

    @property
    def orders_sums(self) -> bool:
        """Whether the run asks for the same bits at any world size."""
        return self.deterministic is True and self.fixed_order


class ParameterGroups(Section):
    no_decay: bool
    lr: dict[str, Any]
    layer_decay: Annotated[Amount, Field(le=1)] | None
    head_lr_multiplier: Annotated[Amount, Field(ge=1)] | None
    frozen_until: dict[str, Any]


class Checkpoint(Section):
    resume: Literal["auto", "force", False]
    baseline: bool
    init_from: str | None
    init_mapping: dict[str, Any]
    max_to_keep: Count | None
    background: Switch
    rescue: Switch
    rescue_seconds: Amount


class Prediction(Section):
    split: Literal["train", "val", "test"]
    format: Literal["jsonl", "csv", "vqa"]


class Generation(Section):
    max_new_tokens: Count | Literal["auto"]
    min_new_tokens: Whole | None
    num_beams: Count
    length_penalty: Annotated[float, Field(allow_inf_nan=False)] | None
    repetition_penalty: Amount | None
    no_repeat_ngram_size: Whole | None
    do_sample: bool
    temperature: Amount
    top_k: Count | None
    top_p: Annotated[Amount, Field(le=1)] | None
    seed: Whole | None
    num_completions: Count
    batch_size: Count
    val_prompts: Count | None
    examples: Whole

    def problems(self) -> Iterator[tuple[str, str]]:
        """Keys that would do nothing."""
        changed = {"temperature": self.temperature != 1, "top_k": self.top_k, "top_p": self.top_p}
        for name in filter(changed.get, changed) if not self.do_sample else ():
            yield f"generation.{name}", "is for sampling. Set generation.do_sample=true, or leave it out."
        if self.do_sample and self.num_beams > 1:
            yield "generation.num_beams", "beams do not go with sampling. Set it to 1, or generation.do_sample=false."
        if self.max_new_tokens != "auto" and (self.min_new_tokens or 0) > self.max_new_tokens:
            yield "generation.min_new_tokens", f"is above generation.max_new_tokens, {self.max_new_tokens}."


class Distributed(Section):
    heartbeat_timeout: Amount
    timeout: Amount
    reward_timeout: Amount
    prepare_on: Literal["global", "node"]


class Env(Section):
    save_dir: str | None
    data_dir: str
    shard_cache_gb: Amount
    user_dir: str | list[str] | None
    work_dir: str | None


class Settings(Section):
    run_type: Literal["train", "val", "test", "predict"]
    dataset: Component | None
    model: Component | None
    optimizer: Component | None
    scheduler: Component | None
    optimizers: dict[str, Component | None]
    update_rule: Component | None
    parameter_groups: ParameterGroups
    batch_transforms: dict[str, Component | None]
    losses: dict[str, Component | None]
    rewards: dict[str, Component | None]
    metrics: dict[str, Component | None]
    callbacks: dict[str, Component | None]
    loggers: dict[str, Component | None]
    training: Training
    checkpoint: Checkpoint
    generation: Generation
    prediction: Prediction
    distributed: Distributed
    backend: Component | None
    launcher: Component | None
    env: Env


def validate(values: dict[str, Any], origins: Mapping[str, str]) -> Settings:
    try:
        settings = Settings.model_validate(values)
    except ValidationError as invalid:
        # A misspelt key is the likelier cause of whatever else is wrong.
        first = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise error_at(origins, *_explain(first)) from None
    if inconsistency := next(_inconsistencies(settings), None):
        raise error_at(origins, *inconsistency)
    return settings


def wrong_value(problem: str, value: Any) -> str:
    """Pydantic's complaint about a value, with the usual remedy."""
    problem = problem.removeprefix("Value error, ").replace("Input should", "should")
    message = f"{problem}, not {value!r:.80}."
    if isinstance(value, str) and value.lower() in ("none", "nil", ""):
        return f"{message} Write null for no value."
    if "string" in problem and isinstance(value, int | float):
        return f"{message} Put it in quotes."
    return message


def _explain(error: Any) -> tuple[str, str]:
    path = error["loc"]
    if error["type"] != "extra_forbidden":
        return dotted(path), wrong_value(error["msg"], error["input"])
    name, parent = str(path[-1]), dotted(path[:-1])
    keys = list(_keys(Settings))
    if elsewhere := [key for key in keys if key == name or key.endswith(f".{name}")]:
        advice = "Nest it, a level to a line." if "." in name else f"Did you mean '{elsewhere[0]}'?"
    else:
        advice = suggest(name, [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == parent], shown=24)
    if not parent and "." not in name:
        advice += "\nA value of your own may stand at the top if an interpolation reads it."
    return dotted(path), f"unknown key. {advice}"


def _keys(section: type[Section]) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield name
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from (f"{name}.{key}" for key in _keys(field.annotation))


def _inconsistencies(settings: Settings) -> Iterator[tuple[str, str]]:
    # A model of the user's own may bring these parts, which shows only once it has been imported.
    is_shipped = str((settings.model or {}).get("_target_", "framework.")).startswith("framework.")
    yield from missing_parts(settings, () if is_shipped else ("dataset", "optimizer", "losses", "metrics"))
    yield from _optimizer_problems(settings)
    yield from settings.generation.problems()
    for key, spec in components_of(settings).items():
        if not is_component(spec):
            odd = [name for name in spec if "target" in name.lower() and name != "target_key"]
            yield key, "has no _target_. " + (f"Did you mean it by '{odd[0]}'?" if odd else "Name the class to build.")
    training = settings.training
    if training.max_updates is None and training.max_epochs is None and settings.run_type == "train":
        yield "training.max_epochs", "the run has no end. Set training.max_epochs or training.max_updates."
    if settings.checkpoint.baseline and settings.run_type == "train":
        yield "checkpoint.baseline", "scores a model with no training. Add run_type=val, test or predict."
    for name in settings.metrics.keys() & {"loss", "num_samples", "update", "split"}:
        yield f"metrics.{name}", "this name is taken in the run's logs. Choose another."


def missing_parts(settings: Settings, brought: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield each key that a run needs and the config lacks, with its message. The model has `brought` some itself."""
    optional = ["scheduler", "update_rule", *brought]
    if any(settings.optimizers.values()):
        optional.append("optimizer")
    for key in COMPONENTS:
        if getattr(settings, key) is None and key not in optional:
            yield key, f"is not set. Choose one with {key}=NAME (see `lockstep list`), or give it a _target_."
    if not any(settings.losses.values()) and settings.run_type == "train" and "losses" not in brought:
        yield "losses", "is empty, so there is nothing to minimise. Add a loss."
    if "metrics" in brought:
        return
    # A loss or metric may report several values, as `name/part`.
    watchers = {"training.early_stop": settings.training.early_stop.model_dump(), **_schedulers(settings)}
    watchable = ["loss", *(name for name, spec in settings.metrics.items() if spec)]
    for key, spec in watchers.items():
        name = str(spec.get("metric", "loss"))
        # A logged value is not known before the run, and nothing but `mode` could say which way is better for it.
        if name.partition("/")[0] not in watchable and spec.get("mode", "auto") == "auto":
            remedy = f"For a value that your code logs, set {key}.mode to min or max."
            yield f"{key}.metric", f"there is no metric '{name}'. {suggest(name, watchable)} {remedy}"


def _optimizer_problems(settings: Settings) -> Iterator[tuple[str, str]]:
    if settings.optimizer is None and settings.scheduler is not None:
        yield "scheduler", "is for `optimizer`, which is null. Move it to optimizers.NAME.scheduler."
    for name, spec in settings.optimizers.items():
        if spec is None:
            continue
        if name == "default" or set(name) & set("./"):
            yield f"optimizers.{name}", "choose another name: 'default' means the key `optimizer`, and . and / divide."
        if is_component(spec) and not spec.get("modules"):
            yield f"optimizers.{name}.modules", "is missing. List the submodules that it trains, as in [encoder]."
        if not isinstance(spec.get("scheduler"), dict | None):
            yield f"optimizers.{name}.scheduler", "should be a _target_ with its arguments, or null."


def _schedulers(settings: Settings) -> dict[str, Component]:
    found = {
        f"optimizers.{name}.scheduler": (spec or {}).get("scheduler") for name, spec in settings.optimizers.items()
    }
    return {key: spec for key, spec in {"scheduler": settings.scheduler, **found}.items() if isinstance(spec, dict)}


def components_of(settings: Settings) -> dict[str, Component]:
    """Every component that is set, by its dotted key."""
    found = {key: getattr(settings, key) for key in COMPONENTS}
    found |= {f"{key}.{name}": spec for key in COMPONENT_MAPS for name, spec in getattr(settings, key).items()}
    return {key: spec for key, spec in found.items() if spec is not None} | _schedulers(settings)
