"""Every example in the manual and in the docstrings runs, and every link leads somewhere."""

import doctest
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rowtensor as rt
import sparse_grad as sg
from sparse_grad.__main__ import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(examples, folder):
    script = folder / "page.py"
    script.write_text(
        "\n".join([f"import sys; sys.path.insert(0, {str(ROOT)!r})", *examples]), encoding="utf-8"
    )
    launcher = TORCHRUN if "init_process_group" in script.read_text(encoding="utf-8") else []
    command = [sys.executable, *launcher, script]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    examples = examples_of(page)
    if any(re.search(r"^import .*torch", example, re.MULTILINE) for example in examples):
        pytest.importorskip("torch")
    run(examples, tmp_path)


def test_the_readmes_numpy_example_learns(tmp_path):
    example = next(code for code in examples_of(ROOT / "README.md") if "import numpy" in code)
    run([example, "assert value < 0.1 * np.mean(rating**2), value"], tmp_path)


def test_the_commands_of_the_first_page_for_files_run(tmp_path, monkeypatch):
    page = ROOT / "docs" / "start-file.md"
    run(examples_of(page)[:1], tmp_path)
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^sparse-grad ([^#\n]+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert {main(command.split()) for command in commands} == {0}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_to_files(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"`[^`]*`", "", page.read_text(encoding="utf-8"))
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_or_the_home_page_lists_every_page():
    fronts = [ROOT / "README.md", ROOT / "docs" / "index.md"]
    text = "".join(page.read_text(encoding="utf-8") for page in fronts)
    assert [page.name for page in PAGES if page not in fronts and f"{page.name})" not in text] == []


@pytest.mark.parametrize("package", [rt, sg], ids=lambda package: package.__name__)
def test_docstring_examples(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    folder = Path(package.__file__).parent
    for source in folder.rglob("*.py"):
        if ">>>" not in source.read_text(encoding="utf-8"):
            continue
        parts = source.relative_to(folder.parent).with_suffix("").parts
        if "torch" in parts and not importlib.util.find_spec("torch"):
            continue
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        # By its text, since a class that names its public module would be passed over.
        for docstring in re.findall(r'"""(.*?)"""', source.read_text(encoding="utf-8"), re.DOTALL):
            names = {**vars(module), "np": np, "rt": rt, "sg": sg}
            runner.run(doctest.DocTestParser().get_doctest(docstring, names, source.name, str(source), 0))
    assert runner.tries > 0
    assert runner.failures == 0
