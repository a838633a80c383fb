"""The fine-tuning jobs that every contender runs, and the clock that times them all."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

IMAGE_SIZE, MAX_LENGTH, LORA_RANK = 160, 128, 8


@dataclass(frozen=True)
class Job:
    model: str
    batch_size: int
    updates: int
    rate: float
    held_out: int
    is_text: bool = False
    enlarged: tuple[int, int] | None = None


JOBS = {
    "banking77": Job("sentence-transformers/all-MiniLM-L6-v2", 64, 24, 4e-4, 512, is_text=True),
    "flowers": Job("vit_small_patch16_224.augreg_in21k_ft_in1k", 16, 12, 1e-4, 96),
    "flowers-resnet": Job("resnet18.a1_in1k", 32, 16, 1e-3, 128),
    "photographs": Job("resnet18.a1_in1k", 16, 8, 1e-3, 32, enlarged=(4032, 3024)),
}
WRITING_JOBS = {
    "e2e": Job("distilbert/distilgpt2", 16, 6, 1e-3, 16),
    "gsm8k": Job("HuggingFaceTB/SmolLM2-135M-Instruct", 8, 4, 1e-3, 8),
}


class Timer:
    """A callback of Lockstep, which the peers call too."""

    may_stop = False

    def __init__(self) -> None:
        self._times: list[tuple[float, float]] = []

    def on_start(self, _: object = None) -> None:
        self.after_update()

    def after_update(self, _: object = None) -> None:
        self._times.append((time.perf_counter(), time.process_time()))

    def on_end(self, _: object = None, **scores: float) -> None:
        seconds, cpu_seconds = ((own[-1] - own[0]) / (len(own) - 1) for own in zip(*self._times, strict=True))
        (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        figures = {"seconds": seconds, "cpu_seconds": cpu_seconds, "megabytes": int(peak) / 1024, **scores}
        Path("figures.json").write_text(json.dumps(figures))
