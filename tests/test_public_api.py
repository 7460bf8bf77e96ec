"""The names and signatures that programs may rely on.

tests/public_api.txt lists them. A release may add lines and keyword arguments, but never drop or change one.
After an addition, rewrite the list with `python -m tests.test_public_api`.
"""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rowtensor
import sparse_grad

LISTING = Path(__file__).with_name("public_api.txt")
LISTED = LISTING.read_text().splitlines() if LISTING.exists() else []


def public_modules(package):
    yield package.__name__
    for found in pkgutil.iter_modules(package.__path__):
        if found.name.startswith("_"):
            continue
        name = f"{package.__name__}.{found.name}"
        yield name
        if found.ispkg:
            inner = pkgutil.iter_modules([str(Path(package.__path__[0]) / found.name)])
            yield from (f"{name}.{module.name}" for module in inner if not module.name.startswith("_"))


# `lowlevel` is outside the promise, as its docstring says.
MODULES = [m for m in (*public_modules(rowtensor), *public_modules(sparse_grad)) if m != "rowtensor.lowlevel"]


def load(name):
    if name.startswith("sparse_grad.torch"):
        pytest.importorskip("torch")
    return importlib.import_module(name)


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in ("rowtensor", "sparse_grad")


def public_things(module):
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            continue
        yield name, thing
        if inspect.isclass(thing):
            members = {key for base in thing.__mro__ if is_ours(base) for key in vars(base)}
            for key in sorted(members):
                if not key.startswith("_") or key == "__call__":
                    yield f"{name}.{key}", getattr(thing, key)


def signature_of(thing):
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, BaseException)):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
    return re.sub(r" at 0x[0-9a-f]+", "", str(inspect.Signature(parameters)))


def listing(name):
    return [f"{name}: {label}{signature_of(thing)}" for label, thing in public_things(load(name))]


@pytest.mark.parametrize("name", MODULES)
def test_the_names_and_signatures_are_those_listed(name):
    assert listing(name) == [line for line in LISTED if line.startswith(f"{name}: ")]


def test_no_listed_module_is_gone():
    assert {line.partition(":")[0] for line in LISTED} <= set(MODULES)


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_has_a_docstring(name):
    module = load(name)
    code = [(label, x) for label, x in public_things(module) if callable(x) or isinstance(x, property)]
    assert module.__doc__
    assert [label for label, thing in code if not inspect.getdoc(thing)] == []


def test_importing_loads_no_optional_library():
    code = "import sys, sparse_grad; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], cwd=LISTING.parent.parent, text=True
    ).split()
    assert "sparse_grad.optim" in loaded
    assert {"torch", "mpi4py", "pandas", "pyarrow", "matplotlib"}.isdisjoint(loaded)


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for name in MODULES for line in listing(name)))
