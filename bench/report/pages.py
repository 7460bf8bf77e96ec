"""Keeps the manual in step with the recorded results.

A page has markers such as `<!--bench speedup models fused-->4.1<!--/-->`. The first word names a function of
`figures`, or is `table` before the name of one of `tables`. The text between the comments is rewritten. In a
sentence a marker must not begin a line, or GitHub would not read that line as Markdown. A suite that is
recorded apart has its name in its markers, as in `<!--bench-gpu`.
"""

import re
import shlex
from pathlib import Path

from bench import ROOT
from bench.cases import RECORDED_APART
from bench.harness.results import Results
from bench.report import figures, tables

RESULTS = ROOT / "bench" / "results.json"
_MARKER = re.compile(rf"<!--bench(?:-({'|'.join(RECORDED_APART)}))? ([^>\n]+)-->.*?<!--/-->", re.DOTALL)


def results_file(suite: str) -> Path:
    """Where a suite is recorded."""
    return RESULTS.with_name(f"results-{suite}.json") if suite in RECORDED_APART else RESULTS


def paths() -> list[Path]:
    """The pages that may have markers."""
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def filled(page: str, results: Results) -> str:
    """The text of a page, with every marker's text made from `results`, or from its suite's own file."""
    unmeasured = Results({"cores": results.machine["cores"]}, results.settings)
    files = {suite: results_file(suite) for suite in RECORDED_APART}
    apart = {suite: Results.load(path) if path.exists() else unmeasured for suite, path in files.items()}

    def fill(marker: re.Match[str]) -> str:
        source = apart[marker[1]] if marker[1] else results
        name, *arguments = shlex.split(marker[2])
        if name == "table":
            text = f"\n\n{tables.markdown(source, *arguments)}\n\n"
        else:
            text = getattr(figures, name)(source, *arguments) or "(not measured)"
        return f"{marker[0].partition('-->')[0]}-->{text}<!--/-->"

    return _MARKER.sub(fill, page)


def rewrite(with_charts: bool = True) -> None:
    """Rewrite the pages and draw their charts."""
    results = Results.load(RESULTS)
    for path in paths():
        path.write_text(filled(path.read_text(encoding="utf-8"), results), encoding="utf-8")
    if with_charts:
        from bench.report import charts  # Matplotlib is slow to import, and a GPU's machine may lack it.

        charts.draw_models(results, ROOT / "docs" / "models.png")
        charts.draw_curve(results, ROOT / "docs" / "deferred.png")
