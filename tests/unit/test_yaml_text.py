import pytest
from ruamel.yaml import YAML

from lakeflow_cdc.model.text.yaml_text import scalar

NAMES = ["shop.orders", "", " a ", "a: b", "a, b", "a #b", "*a", "{a}", "[1]", "null", "No", "~", "007", "1e3", "<<"]
NAMES += ["2024-03-01", 'a"b', "a'b", "a\\nb", "a\nb", "a\tb", "\x1b[2J", "\x85\u2028\xa0\ufeff", "é😀", "\U000e0001"]


@pytest.mark.parametrize("name", NAMES)
def test_a_scalar_parses_back(name):
    text = scalar(name)
    assert text.isprintable()
    assert YAML().load(f"{text}: {{{text}: [{text}]}}") == {name: {name: [name]}}
