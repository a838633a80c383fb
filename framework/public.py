"""Every public name, in one place. Saved configs hold these paths for good; all other paths may change."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# Public module -> name -> the module that defines it.
PUBLIC: dict[str, dict[str, str]] = {
    "framework": {
        "train": "framework.launchers.start",
        "sweep": "framework.sweeps.api",
        "Uniform": "framework.sweeps.grid",
        "LogUniform": "framework.sweeps.grid",
        "Choice": "framework.sweeps.grid",
        "load_model": "framework.inference.model",
        "TrainedModel": "framework.inference.model",
        "Result": "framework.run_folder.result",
        "DatasetBuilder": "framework.data.builder",
        "InMemory": "framework.data.in_memory",
        "download": "framework.data.remote.downloads",
        "call_model": "framework.step.forward",
        "Loss": "framework.contracts",
        "Metric": "framework.contracts",
        "Logger": "framework.contracts",
        "Callback": "framework.contracts",
        "RunState": "framework.contracts",
        "UpdateRule": "framework.contracts",
        "Step": "framework.contracts",
        "LockstepError": "framework.errors",
        "ConfigError": "framework.errors",
        "DataError": "framework.errors",
        "RunFailed": "framework.errors",
        "Interrupted": "framework.errors",
    },
    "framework.data": {
        "Splits": "framework.data.datasets.splits",
        "Digits": "framework.data.datasets.digits",
        "FashionMNIST": "framework.data.datasets.fashion_mnist",
        "ImageFolder": "framework.data.datasets.image_folder",
        "Annotations": "framework.data.datasets.annotations",
        "VQA2": "framework.data.datasets.coco",
        "COCOCaptions": "framework.data.datasets.coco",
        "EasyVQA": "framework.data.datasets.easy_vqa",
        "HuggingFace": "framework.data.datasets.hugging_face",
        "Chat": "framework.tasks.language.data.chat",
        "Text": "framework.tasks.language.data.text",
        "Table": "framework.tasks.tabular.dataset",
        "AudioFolder": "framework.data.datasets.audio_folder",
        "Shards": "framework.data.datasets.shards",
        "Mixture": "framework.data.datasets.mixture",
        "ImageProcessor": "framework.data.processors.image",
        "TextProcessor": "framework.data.processors.text",
        "ChatProcessor": "framework.tasks.language.processing.processor",
        "RegionProcessor": "framework.data.processors.regions",
        "AudioProcessor": "framework.data.processors.audio",
        "TableProcessor": "framework.tasks.tabular.processor",
        "MixUp": "framework.data.loading.mixing",
        "CutMix": "framework.data.loading.mixing",
    },
    "framework.models": {
        "MLP": "framework.models.small",
        "ConvNet": "framework.models.small",
        "GAN": "framework.models.gan",
        "TorchvisionClassifier": "framework.models.torchvision_classifier",
        "Unimodal": "framework.models.multimodal.pooled",
        "Fused": "framework.models.multimodal.pooled",
        "LateFusion": "framework.models.multimodal.pooled",
        "DualEncoder": "framework.models.multimodal.pooled",
        "Tabular": "framework.models.multimodal.pooled",
        "TopDown": "framework.models.multimodal.top_down",
        "MMBT": "framework.models.multimodal.mmbt",
        "VisualBERT": "framework.models.multimodal.single_stream",
        "ViLT": "framework.models.multimodal.single_stream",
        "ViLBERT": "framework.models.multimodal.vilbert",
        "TransformersModel": "framework.models.transformers_model",
        "CausalLM": "framework.tasks.language.models.text",
        "Seq2Seq": "framework.tasks.language.models.text",
        "ImageToText": "framework.tasks.language.models.image_to_text",
        "ConvEncoder": "framework.models.encoders.image",
        "RegionEncoder": "framework.models.encoders.image",
        "TorchvisionEncoder": "framework.models.encoders.backbones",
        "TimmEncoder": "framework.models.encoders.backbones",
        "BagOfWords": "framework.models.encoders.text",
        "LSTMEncoder": "framework.models.encoders.text",
        "TransformersEncoder": "framework.models.encoders.text",
        "TableEncoder": "framework.tasks.tabular.encoder",
        "AudioConvEncoder": "framework.models.encoders.audio",
        "TransformersAudioEncoder": "framework.models.encoders.audio",
        "ClassificationHead": "framework.models.heads",
        "MultiLabelHead": "framework.models.heads",
        "MatchingHead": "framework.models.heads",
        "MaskedLanguageHead": "framework.models.heads",
    },
    "framework.losses": {
        "CrossEntropy": "framework.losses.classification",
        "BinaryCrossEntropy": "framework.losses.classification",
        "Regression": "framework.losses.regression",
        "Contrastive": "framework.losses.contrastive",
        "SigLIP": "framework.losses.contrastive",
        "LanguageModelLoss": "framework.tasks.language.loss",
        "ModelLoss": "framework.losses.model_loss",
        "TensorLoss": "framework.losses.tensor_loss",
        "DiscriminatorLoss": "framework.losses.adversarial",
        "GeneratorLoss": "framework.losses.adversarial",
        "DistillationLoss": "framework.losses.distillation",
    },
    "framework.rules": {
        "Adversarial": "framework.rules.adversarial",
        "Distillation": "framework.rules.distillation",
    },
    "framework.metrics": {
        "Accuracy": "framework.metrics.accuracy",
        "VQAAccuracy": "framework.metrics.accuracy",
        "RecallAtK": "framework.metrics.recall",
        "RMSE": "framework.metrics.regression",
        "MAE": "framework.metrics.regression",
        "R2": "framework.metrics.regression",
        "Perplexity": "framework.tasks.language.metrics.perplexity",
        "BLEU": "framework.tasks.language.metrics.texts",
        "ROUGE": "framework.tasks.language.metrics.texts",
        "CIDEr": "framework.tasks.language.metrics.texts",
        "ExactMatch": "framework.tasks.language.metrics.texts",
        "AnswerAccuracy": "framework.tasks.language.metrics.texts",
    },
    "framework.optim": {"WarmupDecay": "framework.optim.schedulers"},
    "framework.training": {
        "EMA": "framework.training.callbacks.ema",
        "TensorBoard": "framework.training.callbacks.tensorboard",
        "MLflow": "framework.training.trackers.loggers",
        "WandB": "framework.training.trackers.loggers",
        "Profiler": "framework.training.callbacks.profiler",
    },
    "framework.distributed": {
        "auto": "framework.distributed.backends.auto",
        "Single": "framework.distributed.backends.single",
        "DDP": "framework.distributed.backends.ddp",
        "FSDP": "framework.distributed.backends.fsdp",
        "Horovod": "framework.distributed.backends.horovod",
        "DeepSpeed": "framework.distributed.backends.deepspeed",
        "XLA": "framework.distributed.backends.xla",
        "Backend": "framework.distributed.backends.base",
    },
    "framework.launchers": {
        "Local": "framework.launchers.local",
        "Static": "framework.launchers.static",
        "Elastic": "framework.launchers.elastic",
        "Horovod": "framework.launchers.horovod",
        "Ray": "framework.launchers.ray",
    },
}


def lazy_exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which import a public name only when it is used."""
    names = PUBLIC[package]

    def find(name: str) -> Any:
        if name in names:
            return getattr(import_module(names[name]), name)
        if f"{package}.{name}" in PUBLIC:
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted(names)
