"""The exported names are those that the manual lists, since each must keep working for ever."""

import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

import tercet

PAGE = (Path(__file__).parents[1] / "docs/reference/python-api.md").read_text()
LISTED = defaultdict(list)
for module, names in re.findall(r"^\| `(tercet[\w.]*)` \|(.*?)\|", PAGE, re.MULTILINE):
    LISTED[module] += re.findall(r"`(\w+)`", names)


def test_every_public_module_is_listed():
    files = Path(tercet.__file__).parent.glob("[!_]*.py")
    assert set(LISTED) == {"tercet", *(f"tercet.{file.stem}" for file in files)}


@pytest.mark.parametrize("name", LISTED)
def test_a_module_exports_what_is_listed(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(LISTED[name])
    assert [each for each in module.__all__ if not hasattr(module, each)] == []
    assert set(module.__all__) <= set(dir(module))
