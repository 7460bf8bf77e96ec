"""docs/functions.md lists exactly what can be differentiated."""

import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np

import sparse_grad as sg
from sparse_grad.autodiff._authoring import registered

PAGE = (Path(__file__).parents[2] / "docs" / "functions.md").read_text(encoding="utf-8")
AFTER_NUMPY_2_0 = {"unstack", "cumulative_sum", "cumulative_prod", "matvec", "vecmat", "top_k", "minmax"}


def test_it_lists_the_rule_table():
    listed = {
        getattr(pkgutil.resolve_name(module), name)
        for module, names in re.findall(r"^\| [\w ,]+ \| `([a-z.]+)` \| (.+) \|$", PAGE, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
        if hasattr(np, name) or name not in AFTER_NUMPY_2_0
    }
    assert listed == set(registered())


def signatures_under(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.+?) \|", section, re.MULTILINE))
    return dict(re.findall(r"`(\w+)\((.*?)\)`", first_cells))


def spelled(function):
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(
        p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        for p in parameters
        if p.kind is not p.KEYWORD_ONLY
    )


def test_it_gives_the_signatures_of_ops_and_losses():
    for heading, module in [("sg.ops", sg.ops), ("sg.losses", sg.losses)]:
        names = set(module.__all__) - set(sg.__all__)
        assert signatures_under(heading) == {name: spelled(getattr(module, name)) for name in names}
