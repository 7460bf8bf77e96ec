"""The API reference: a page for each public module, from its `__all__` and its docstrings."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import numpy as np
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
PACKAGES = ("rowtensor", "sparse_grad")


class Reference:
    def __init__(self) -> None:
        loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
        self.modules = [module for package in PACKAGES for module in _public_modules(loader.load(package))]
        # What several modules export is described in the outermost.
        self.homes: dict[str, str] = {}
        for module in self.modules:
            for thing in _exports(module):
                self.homes.setdefault(thing.canonical_path, thing.path)

    def pages(self) -> dict[str, str]:
        rows = [f"| [`{m.path}`]({m.path}.md) | {m.docstring.lines[0]} |" for m in self.modules]
        index = "\n".join(["# API reference\n", "| module | about |", "| --- | --- |", *rows])
        return {"index": index} | {module.path: "\n\n".join(self.page(module)) for module in self.modules}

    def page(self, module: griffe.Module) -> Iterator[str]:
        yield f"# {module.path}"
        yield _entry(module, members=False, show_root_heading=False, show_root_toc_entry=False)
        exports = _exports(module)
        if shared := [thing for thing in exports if self.homes[thing.canonical_path] != thing.path]:
            yield f"These names are also here: {', '.join(map(self.link, shared))}."
        for thing in exports:
            if self.homes[thing.canonical_path] == thing.path:
                yield from self.class_entry(thing) if thing.is_class else [_entry(thing)]

    def class_entry(self, cls: griffe.Alias) -> Iterator[str]:
        """A member of a private base is described in full, and one of a public base by a link."""
        bases = [base for base in cls.mro() if base.path in self.homes]
        inherited = {member.canonical_path for base in bases for member in _members(base)}
        own = [member.name for member in _members(cls) if member.canonical_path not in inherited]
        yield _entry(cls, members=own or False, inherited_members=own, show_if_no_docstring=True)
        for base in bases[:1]:
            if names := [f"`{member.name}`" for member in _members(base) if member.name not in own]:
                yield f"**Inherited from {self.link(base)}:** {', '.join(names)}."

    def link(self, thing: griffe.Object | griffe.Alias) -> str:
        return f"[`{thing.name}`][{self.homes[thing.canonical_path]}]"


def _public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    for name, inner in sorted(module.members.items()):
        is_public = not name.startswith("_") and inner.path != "rowtensor.lowlevel"
        if is_public and not inner.is_alias and inner.is_module:
            yield from _public_modules(inner)


def _exports(module: griffe.Module) -> list[griffe.Alias]:
    return [module[name] for name in sorted(module.exports, key=str.lower) if not module[name].is_module]


def _members(cls: griffe.Class | griffe.Alias) -> list[griffe.Alias]:
    """The methods, properties and class attributes. The docstring of the class tells of the others."""
    return [
        member
        for name, member in sorted(cls.all_members.items())
        if (name == "__call__" or not name.startswith("_"))
        and (member.docstring or member.is_function or "class-attribute" in member.labels)
        and (member.docstring or name not in cls.parameters)
    ]


def _entry(thing: griffe.Object | griffe.Alias, **options: Any) -> str:
    return f"::: {thing.path}\n    options: {json.dumps(options)}"


def on_config(config: MkDocsConfig) -> None:
    global pages
    pages = {f"reference/{name}.md": text for name, text in Reference().pages().items()}
    config.nav.append({"API reference": list(pages)})


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_post_build(config: MkDocsConfig) -> None:
    """Compare the pages with the names that the tests find by importing the packages."""
    sections: dict[str, str] = {}
    for page in sorted(Path(config.site_dir, "reference").glob("*.html"), key=lambda page: page.stem):
        article = page.read_text(encoding="utf-8").partition("<article")[2].partition("</article>")[0]
        introduction, *entries = re.split(r'<h2 id="([\w.]+)"', article)
        sections |= zip(entries[::2], entries[1::2], strict=True)
        for home, name in re.findall(r'#([\w.]+)\.(\w+)"><code>', introduction):
            sections[f"{page.stem}.{name}"] = sections[f"{home}.{name}"]
    listing = (ROOT / "tests" / "public_api.txt").read_text(encoding="utf-8")
    missing = [
        f"{module}.{name} {member}".strip()
        for module, name, member in re.findall(r"(?m)^([\w.]+): (\w+)\.?(\w*)", listing)
        if not re.search(rf"\b{member or name}\b", sections.get(f"{module}.{name}", ""))
        and not (name == "Parameter" and hasattr(np.ndarray, member))  # NumPy describes those
    ]
    if missing:
        raise PluginError(f"The API reference lacks {', '.join(missing)}")
    if private := re.findall(r'<h3 id="([\w.]+\._(?!_call__)\w+)"', "".join(sections.values())):
        raise PluginError(f"The API reference shows the private {', '.join(private)}")
