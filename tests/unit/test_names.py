"""No two modules, and no two public classes, have one name."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [*ROOT.glob("prefixstore/**/[!_]*.py"), *ROOT.glob("cli/**/[!_]*.py")]


def test_each_name_is_used_once():
    classes = [n for f in SOURCES for n in re.findall(r"^class ([A-Z]\w*)", f.read_text(), re.M)]
    assert len(classes) > len(SOURCES) / 2 > 50
    names = Counter([*classes, *(file.name for file in SOURCES)])
    assert [name for name, uses in names.items() if uses > 1] == []
