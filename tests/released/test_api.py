"""Every call that release 0.1.0 accepted is still accepted, and means the same. `api.txt` never changes."""

import ast
import functools
import re

import pytest

from tests.released.cases import API
from tests.test_public_api import load, signature_of

POSITIONAL = ("positional only", "positional")


def parameters(signature):
    """The kind and the default of each parameter in the text of a signature, by name."""
    quoted = re.sub(r"<[^<>]*>", lambda match: repr(match[0]), signature)
    args = ast.parse(f"def f{quoted}: ...").body[0].args
    kinds = [POSITIONAL[0]] * len(args.posonlyargs) + [POSITIONAL[1]] * len(args.args)
    kinds += ["keyword"] * len(args.kwonlyargs)
    defaults = (
        [None] * (len(args.posonlyargs + args.args) - len(args.defaults)) + args.defaults + args.kw_defaults
    )
    named = zip(args.posonlyargs + args.args + args.kwonlyargs, kinds, defaults, strict=True)
    found = {arg.arg: (kind, default and ast.unparse(default)) for arg, kind, default in named}
    return found | {stars: (stars, "") for stars, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}


def accepts(today, released):
    new, old = parameters(today), parameters(released)
    new_order, old_order = ([name for name in p if p[name][0] in POSITIONAL] for p in (new, old))
    if (new_order if "*" in old else new_order[: len(old_order)]) != old_order:
        return False
    return all(
        name in new and new[name][0] in (kind, "positional") and default in (None, new[name][1])
        for name, (kind, default) in old.items()
    ) and all(new[name][1] is not None for name in new.keys() - old.keys())


@pytest.mark.parametrize("module", dict.fromkeys(line.partition(":")[0] for line in API))
def test_todays_api_accepts_every_released_call(module):
    package, broken = load(module), []
    for line in API:
        if match := re.fullmatch(rf"{re.escape(module)}: ([\w.]+)(.*)", line):
            names, released = match[1].split("."), match[2]
            assert names[0] in package.__all__
            today = signature_of(functools.reduce(getattr, names, package))
            if not (accepts(today, released) if today and released else today == released):
                broken.append(f"{line} is now {today}")
    assert broken == []


@pytest.mark.parametrize(
    ("today", "accepted"),
    [
        ("(a, b=1, *, c=<class 'int'>)", True),
        ("(a=0, b=1, d=2, *, e=3, c=<class 'int'>, **more)", True),
        ("(a, b=1, c=<class 'int'>)", True),
        ("(a, b=1)", False),
        ("(a, b=2, *, c=<class 'int'>)", False),
        ("(a, b, *, c=<class 'int'>)", False),
        ("(x, b=1, *, c=<class 'int'>)", False),
        ("(a, /, b=1, *, c=<class 'int'>)", False),
        ("(a, d=0, b=1, *, c=<class 'int'>)", False),
        ("(a, *, b=1, c=<class 'int'>)", False),
        ("(a, b=1, *, d, c=<class 'int'>)", False),
    ],
)
def test_only_additions_count_as_compatible(today, accepted):
    assert accepts(today, "(a, b=1, *, c=<class 'int'>)") == accepted
