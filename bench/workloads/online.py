"""One pass over a click log by a whole process, and the log loss of its model on later rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from bench.harness.trial import Job, Report
from bench.workloads import QUICK_ROWS, Workload
from bench.workloads.click_logs import ClickLog
from bench.workloads.data import public_file
from bench.workloads.recommenders import CRITEO_FILES

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class OnePass(Workload):
    """Learn a log in its order, from a text file, and save the model.

    Attributes:
        log: Without one, the real rows of Criteo.
        is_raw: Whether the file has tabs and no header, as Criteo's own have, or is a CSV file.
        max_rows: Our bound on the tables.
        vw_options: Vowpal Wabbit's, beyond the logistic loss.
    """

    task: ClassVar[str] = "one_pass"

    log: ClickLog | None
    is_raw: bool = False
    runs: int = 1
    max_rows: int | None = None
    vw_options: tuple[str, ...] = ()

    def files(self) -> list[str]:
        return [] if self.log else CRITEO_FILES

    def shrunk(self) -> OnePass:
        log = self.log and replace(self.log, rows=2 * QUICK_ROWS, test_rows=QUICK_ROWS)
        return replace(self, log=log, runs=1, max_rows=self.max_rows and 10 * QUICK_ROWS)

    def blocks(self, is_test: bool) -> Iterator[pa.Table]:
        """The rows, with the columns of a `ClickLog`."""
        import pyarrow.csv

        if self.log:
            yield from self.log.blocks(is_test)
        else:
            rows = pyarrow.csv.read_csv(self.text_file(is_test)).drop_columns("Id")
            yield rows.rename_columns(["label", *rows.column_names[1:]])

    def text_file(self, is_test: bool) -> Path:
        """The training file or the test file. A generated one is written into the current folder."""
        import pyarrow.csv

        if not self.log:
            return public_file(CRITEO_FILES[is_test])
        path = Path("log-test" if is_test else "log-training").with_suffix(".tsv" if self.is_raw else ".csv")
        with path.open("wb") as file:
            for number, block in enumerate(self.log.blocks(is_test)):
                options = pyarrow.csv.WriteOptions(
                    include_header=not (number or self.is_raw),
                    delimiter="\t" if self.is_raw else ",",
                    quoting_style="none",
                )
                pyarrow.csv.write_csv(block, file, options)
        return path

    def job(self, train: Callable[[], dict[str, float]], score: Callable[[], dict[str, float]]) -> Job:
        """Drive an engine's two commands, which give figures. Its files' names start with `log-`."""

        def run(number: int) -> Report:
            return Report(train() | ({} if number else score()))

        def close() -> None:  # The worker stays for other cases, and these may be gigabytes.
            for path in Path().glob("log-*"):
                path.unlink()

        return Job(run, self.runs, close)
