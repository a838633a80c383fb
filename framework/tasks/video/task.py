"""The tasks of models that read clips."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw

from framework.contracts import Batch, Sample
from framework.data.annotations.columns import NO_LABELS, Columns
from framework.data.annotations.label_columns import LabelReader
from framework.data.annotations.rows import AnnotatedRow
from framework.data.annotations.video_checks import BAD_VIDEO
from framework.data.checks.paths import FileFinder
from framework.data.checks.problems import Origin, Problems
from framework.data.formats.layout import Layout
from framework.data.formats.records import read_records
from framework.data.processors.audio_io import Part
from framework.data.processors.video import as_clip
from framework.data.processors.video_files import SUFFIXES
from framework.data.processors.video_io import check_clip, sound_track
from framework.tasks.classification.task import Classification
from framework.tasks.common.drawing import load_font
from framework.tasks.common.task import ScoringTask
from framework.tasks.regression.task import Regression

_DRAWN_FRAMES, _SIDE, _GAP, _CAPTION = 8, 156, 4, 18  # The last three are in pixels.


class _ClipTask(ScoringTask):
    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        return super().make_batch([self._with_sound(sample) for sample in samples])

    def read_file(self, path: Path) -> Iterator[tuple[Any, Sample]]:
        """Find a table's columns as training does, so that a row's start and end count."""
        problems, layout, find = Problems("the rows"), Layout(Origin(str(path))), FileFinder(path.parent, SUFFIXES)
        columns = Columns(NO_LABELS, self.processors, LabelReader("", (), ()))
        samples = []
        for row in columns.rows(read_records(path, columns.score, None, layout, problems), layout, problems):
            try:
                samples.append((row.id, sample := self._sample_of(row, find)))
                if "video" in sample:
                    check_clip(sample["video"])
            except ValueError as error:
                problems.add(BAD_VIDEO, layout.origin.at(row.place), f"{row.video!s:.120}: {error}")
        problems.raise_if_any(None)
        return iter(samples)

    def draw(self, sample: Sample, prediction: Mapping[str, Any] | None) -> Image.Image:
        """Draw a strip of the frames that the model sees, below what was true and what was predicted."""
        video, (mean, std) = sample["video"], torch.tensor(self.facts["video_statistics"])[..., None, None]
        shown = video[torch.linspace(0, len(video) - 1, min(len(video), _DRAWN_FRAMES)).round().long()]
        frames = (255 * (shown * std + mean)).round().clamp(0, 255).byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
        height = round(_SIDE * frames.shape[1] / frames.shape[2])
        strip = Image.new("RGB", (max(len(frames), 4) * (_SIDE + _GAP), _CAPTION + height), "white")
        for number, frame in enumerate(frames):
            picture = Image.fromarray(frame.numpy()).resize((_SIDE, height), Image.Resampling.BOX)
            strip.paste(picture, (number * (_SIDE + _GAP), _CAPTION))
        ImageDraw.Draw(strip).text((0, 2), self._caption(sample, prediction), "black", load_font())
        return strip

    def _caption(self, sample: Sample, prediction: Mapping[str, Any] | None) -> str:
        truth = self.describe(torch.as_tensor(sample["targets"])[None]) if "targets" in sample else {}
        row = {name: values[0] for name, values in truth.items()} | dict(prediction or {})
        parts = []
        for word, keys in (
            ("true", ("target_label", "target_labels", "target")),
            ("predicted", ("label", "labels", "prediction")),
        ):
            if (value := next((row[key] for key in keys if key in row), None)) is not None:
                parts.append(f"{word}: {value}")
        return "    ".join(parts)

    def _with_sound(self, sample: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.facts.get("hears_sound_track") and "video" in sample and "audio" not in sample:
            return {**sample, "audio": sound_track(as_clip(sample["video"]))}
        return sample

    def _sample_of(self, row: AnnotatedRow, find: FileFinder) -> Sample:
        sample = {name: value for name in self.columns if (value := getattr(row, name, None)) is not None}
        for name in sample.keys() - {"text", "text_pair"}:
            file = find(sample[name]) if isinstance(sample[name], str) else sample[name]
            sample[name] = Part(file, *row.part or ()) if name in ("video", "audio") else file
        return sample


class VideoClassification(_ClipTask, Classification):
    """Predicts the classes of clips, and draws each as a strip of frames. It is the default task for the role `video`.

    Args:
        info: The dataset's `info()`, which Lockstep fills in.
        processors: The dataset's `processors()`, which Lockstep fills in.
        tensor_inputs: For a dataset with no processors, the shape and type of each input. Lockstep fills it in.
    """


class VideoRegression(_ClipTask, Regression):
    """Predicts numbers from clips. It is the default task for the role `video` where the targets are real numbers.

    Args:
        info: The dataset's `info()`, which Lockstep fills in.
        processors: The dataset's `processors()`, which Lockstep fills in.
        tensor_inputs: For a dataset with no processors, the shape and type of each input. Lockstep fills it in.
    """
