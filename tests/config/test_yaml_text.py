from http import HTTPStatus
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from framework.config.yaml_file import yaml_text

LOOKALIKES = ["1e-4", "1_000", "010", "0x1F", "1:30", "nan", "inf", "y", "N", "on", "No", "null", "~", "2024-01-01", ""]
TEXTS = st.text("ayN é雪#'\"\\{[,:\t\n") | st.text("019.e-+_ :")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS | st.integers(), inner, max_size=3),
    max_leaves=8,
)


@given(VALUES)
@example([*LOOKALIKES, "???", "${oc.env:TOKEN}", r"\${text}", (1, 2), b"bytes", Path("a"), HTTPStatus.OK])
def test_the_text_is_omegaconfs(value):
    values = {"key": value}
    assert yaml_text(values) == OmegaConf.to_yaml(values)


def test_a_value_that_occurs_twice_is_written_twice():
    twice = [1]
    assert yaml_text({"a": twice, "b": twice}) == "a:\n- 1\nb:\n- 1\n"
