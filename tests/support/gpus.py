"""Only a run of `pytest -m gpu` sees the machine's GPUs. In any other, `training.device=auto` means the CPU.

CUDA reads its variable once in a process, so this cannot be decided for each test.
"""

import os

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_GIVEN = os.environ.get(_VARIABLE)


def hide():
    os.environ[_VARIABLE] = ""


def show():
    if _GIVEN is None:
        os.environ.pop(_VARIABLE, None)
    else:
        os.environ[_VARIABLE] = _GIVEN


def are_hidden():
    return os.environ.get(_VARIABLE) == ""


def selects_only_gpu_tests(marker_expression):
    words = marker_expression.split()
    return words == ["gpu"] or (words[:2] == ["gpu", "and"] and "or" not in words)
