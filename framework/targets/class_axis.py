"""Which axis of a model's scores holds the classes, where the config does not say."""

from collections.abc import Sequence


class ClassAxis:
    """Torch's losses have the classes on axis 1, and models of sequences on the last. The targets' shape tells which.

    Where both fit, images and volumes are read as torch reads them. A sequence may be as long as there are classes by
    chance, and is then read as the batches before it were.
    """

    def __init__(self, given: int | None) -> None:
        self._given = given
        self._of_sequences: int | None = None

    def find(self, scores: Sequence[int], targets: Sequence[int]) -> int:
        """Find the axis from the two shapes. Targets are class numbers or, in the scores' shape, probabilities."""
        if self._given is not None:
            return self._given
        if len(scores) <= 2:
            return -1
        second, last = (_fits(scores, targets, axis) for axis in (1, len(scores) - 1))
        if second != last:
            self._of_sequences = 1 if second else -1
            return self._of_sequences
        if not second and tuple(scores) != tuple(targets):
            return -1  # Flattened targets, or a misfit that the caller reports.
        if len(scores) > 3:
            return 1
        if self._of_sequences is None:
            raise ValueError(
                f"scores of shape {list(scores)} may have their classes on axis 1, as torch's losses expect, or on "
                "the last. Set class_dim to 1 or -1."
            )
        return self._of_sequences


def _fits(scores: Sequence[int], targets: Sequence[int], axis: int) -> bool:
    before, after = tuple(scores[:axis]), tuple(scores[axis + 1 :])
    return tuple(targets) in (before + after, (*before, 1, *after))
