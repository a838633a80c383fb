"""Shares of a split that qualify its scores, for a builder's `split_shares`. Too large a share is refused."""

from framework.errors import SettingError

Shares = dict[str, dict[str, float]]  # Split -> a name in `result.json` -> a share from 0 to 1.

MOST_OVERLAP, MOST_CUT = 0.5, 0.25


def overlap_share(
    split: str, share: float, example: str, key: str | None = None, check_overlap: bool | None = None
) -> dict[str, float]:
    """Report the share of held-out samples that are copies of training samples. `example` names one.

    `key` is the setting that chose the split, by default `dataset.SPLIT`. `check_overlap` is the dataset's argument of
    that name, if it has one.
    """
    if share > MOST_OVERLAP and check_overlap is not False:
        escape = (
            " If new data will repeat the inputs as often, set dataset.check_overlap=false." if check_overlap else ""
        )
        raise SettingError(
            key or f"dataset.{split}",
            f"{share:.0%} of the {split} split's samples are copies of samples that are trained on, as {example} is, "
            "so its scores would mean little.\nRemove the copies from either split, or name other data. To score the "
            f"training data on purpose, give dataset.{split} the very value of dataset.train.{escape}",
        )
    return {"overlap_share": float(share)} if share else {}


def cut_share(split: str, share: float, length: int, key: str, is_chosen: bool) -> dict[str, float]:
    """Report the share of samples cut at `length` tokens. Refuse a large one, unless the config has set `key`."""
    if share > MOST_CUT and not is_chosen:
        raise SettingError(
            key,
            f"is not set, and {share:.0%} of the {split} split's samples would be cut at {length:,} tokens.\n"
            f"Set it to a length that holds them, or to {length} if their beginnings are enough.",
        )
    return {"cut_share": float(share)} if share else {}
