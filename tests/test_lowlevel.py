"""The door between the two packages hands out nothing that `sparse_grad` can do without."""

import re
from pathlib import Path

import sparse_grad
from rowtensor import lowlevel

USE = re.compile(r"from rowtensor\.lowlevel import (\([^)]*\)|.*)|\blowlevel\.(\w+)")


def test_every_name_is_used():
    package = Path(sparse_grad.__file__).parent
    source = "\n".join(file.read_text() for file in [*package.rglob("*.py"), *package.rglob("*.pyx")])
    used = {name for use in USE.findall(source) for name in re.findall(r"\w+", " ".join(use))}
    handed_out = {name for name in vars(lowlevel) if not name.startswith("_")}
    assert "RowStore" in handed_out
    assert handed_out - used == set()
