"""Make Markdown that was written to be read in the repository work in the site too."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def on_config(config: MkDocsConfig) -> None:
    config.nav.append("changelog.md")
    config.nav.append({"Examples": [f"examples/{example.stem}.md" for example in EXAMPLES]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    changes = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changes))
    for example in EXAMPLES:
        page = f"# {example.name}\n\n````python\n{example.read_text(encoding='utf-8')}````\n"
        files.append(File.generated(config, f"examples/{example.stem}.md", content=page))


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)
    markdown = markdown.replace("](../CHANGELOG.md", "](changelog.md")
    # GitHub needs a bar escaped in a table's code spans, where Python-Markdown would show the backslash.
    return re.sub(r"(?m)^\|.*", lambda row: re.sub(r"`[^`]*`", _unescape_bars, row[0]), markdown)


def _unescape_bars(code: re.Match[str]) -> str:
    return code[0].replace(r"\|", "|")
