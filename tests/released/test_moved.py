"""Pickles do not depend on which file holds a class."""

import inspect
import pickle
import pkgutil
import subprocess
import sys
import typing

import pytest

import rowtensor as rt
import sparse_grad as sg
from rowtensor import _moved
from tests.released.cases import HERE
from tests.test_public_api import MODULES, load


@pytest.mark.parametrize("module", MODULES)
def test_public_names_pickle_under_a_public_module(module):
    package = load(module)
    for thing in filter(callable, (getattr(package, name) for name in package.__all__)):
        assert thing.__module__ in MODULES, thing
        assert pickle.loads(pickle.dumps(thing)) is thing


def test_the_source_of_functions_and_methods_is_found():
    assert inspect.getsource(rt.segment_sum).startswith("def segment_sum(")
    assert "def coalesce(" in inspect.getsource(rt.RowTensor.coalesce)


def test_the_type_hints_of_classes_resolve():
    assert typing.get_type_hints(sg.Gradients)["params"] == tuple[sg.Parameter, ...]
    assert typing.get_type_hints(load("sparse_grad.recsys").BPR)["dim"] is int


def test_every_row_of_the_table_leads_somewhere():
    for old, new in _moved.MOVED.items():
        load(old.partition(":")[0])
        target = pkgutil.resolve_name(new)
        assert inspect.ismodule(target) or pkgutil.resolve_name(old) is target


def test_a_fresh_process_finds_names_that_moved_or_were_renamed(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/_kept.py").write_text("class Stays: ...")
    (tmp_path / "shop/_new.py").write_text("class Moved: ...\nclass Renamed: ...")
    rows = {"shop._gone": "shop._new", "shop._kept:Old": "shop._new:Renamed"}
    (tmp_path / "shop/__init__.py").write_text(
        f"from rowtensor._moved import *\nMOVED.update({rows})\n__all__ = []\npublish(__name__)"
    )
    code = f"""
import pickle, sys
sys.path.append({str(tmp_path)!r})
for name in (b"_gone\\nMoved", b"_kept\\nOld", b"_kept\\nStays"):
    print(pickle.loads(b"cshop." + name + b"\\n.").__name__)
print(hasattr(sys.modules["shop._gone"], "__file__"), hasattr(sys.modules["shop._kept"], "Moved"))
"""
    found = subprocess.check_output([sys.executable, "-c", code], cwd=HERE.parent.parent, text=True)
    assert found.split() == ["Moved", "Renamed", "Stays", "False", "False"]
