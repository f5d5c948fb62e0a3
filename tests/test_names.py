"""A class's name is enough to find it."""

import re
from collections import Counter

from tests.support.launching import ROOT


def test_no_two_public_classes_share_a_name():
    sources = (path.read_text() for path in (ROOT / "framework").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE))
    assert names["Trainer"] == 1
    assert [name for name, count in names.items() if count > 1] == []
