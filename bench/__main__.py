"""Time rowtensor beside its peers, and beside the limit that memory sets.

suites:
  steps      lookup, backward and update: five workloads, four optimizers
  variants   the same at other widths, with ragged bags and with int32 ids
  ops        coalesce; segment sum, product and maximum with their gradients
  allreduce  the sparse mean over two ranks of one thread, against gloo
  training   the tape's cost per op, an MLP, clipping with a loss scale, DLRMs
  keyed      a table called with raw keys, against TFRA; its limit is a plain table
  models     whole steps of nine models, with and without sg.fuse
  batch256   the same at a batch of 256
  sweeps     an Adagrad step over rows, batch, width, skew, threads and dtype

examples:
  python -m bench.setup                          install the peers
  python -m bench steps --chart steps.png
  python -m bench bag-zipf/adam 'lookup-*/sgd' --engines ours,limit
  python -m bench steps --load all.json --markdown steps.md

method:
  Each engine has its own process and the same threads and inputs. Where there
  are several ways to call it, the fastest is found first; the table names it.
  The PyTorch, FBGEMM, TensorFlow and MindSpore processes, drop-ins included,
  get a malloc that keeps freed memory, and PyTorch gets huge pages. Our NumPy
  engine runs with its defaults. bench/engines/ holds every engine's code.

  Before timing, an engine's output and its changes to the parameters must
  match the first engine's to a relative L2 difference ("differs") of 1e-3, or
  1e-2 in networks with ReLUs.

  Engines then take turns, in an order that reverses each round, with the others
  stopped by SIGSTOP so that no idle thread spins. A round is the mean of its
  calls, allocation included, after a few untimed ones. The table gives the
  median of the rounds, half their range as the spread, and the speed-up over the
  fastest peer. Engines that don't fit in memory together run in successive groups.
  CONTENDED marks an engine whose threads queued for a core for over a tenth of
  the time: something else was running, or it runs more threads than there are cores.

  Peak memory is resident memory beyond inputs, tables and optimizer state, with
  the default malloc. GB/s counts only the bytes that a step must move.

The exit status is 1 if an engine failed or disagreed. A missing peer is reported.
"""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from bench import machine, tables
from bench.cases import Case, select
from bench.engines import ENGINES
from bench.results import CaseResult, Results
from bench.runner import Runner, Settings

_QUICK_SELECTION = (
    "steps",
    "variants/adagrad",
    "ops",
    "allreduce",
    "training",
    "keyed",
    "models/fm",
    "sweeps",
)


def _parser() -> argparse.ArgumentParser:
    description, _, epilog = (__doc__ or "").partition("\n\n")
    parser = argparse.ArgumentParser(
        "python -m bench", None, description, epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("selection", nargs="*", help="parts of case names, joined by / to narrow; * matches (default: all)")
    add("--list", action="store_true", help="list the selected cases and their engines")
    add("--quick", action="store_true", help="tiny sizes: checks the harness, measures nothing of use")
    add("--engines", metavar="A,B", help=f"in place of each case's own, from: {', '.join(ENGINES)}")
    add("--threads", type=int, metavar="N", default=machine.cores(), help="default: all cores")
    add("--rounds", type=int, metavar="N", default=5, help="default: 5")
    add("--seconds", type=float, metavar="S", default=0.15, help="of an engine's round (default: 0.15)")
    add("--default-malloc", action="store_true", help="leave every engine's allocator as it is")
    add("--json", type=Path, metavar="FILE", help="write every figure")
    add("--markdown", type=Path, metavar="FILE", help="write a table for each suite")
    add("--chart", type=Path, metavar="FILE", help="draw the first selected suite, as .png or .svg")
    add("--load", type=Path, metavar="FILE", help="report on an earlier --json file; run nothing")
    return parser


def _cases(options: argparse.Namespace) -> list[Case]:
    """The cases to run. Raises ValueError for any option that would fail later, after the long part."""
    for name in ("threads", "rounds", "seconds"):
        if not getattr(options, name) > 0:
            raise ValueError(f"--{name} must be positive, not {getattr(options, name)}")
    for path in filter(None, (options.json, options.markdown, options.chart)):
        if not path.parent.is_dir():
            raise ValueError(f"can't write {path}: there is no directory {path.parent}")
    if options.chart and options.chart.suffix not in (".png", ".svg"):
        raise ValueError(f"--chart must end in .png or .svg, not {options.chart}")
    if options.load and not options.load.is_file():
        raise ValueError(f"there is no file {options.load} to load")
    cases = select(options.selection or (_QUICK_SELECTION if options.quick else ()), machine.cores())
    if options.engines:
        engines = tuple(dict.fromkeys(options.engines.split(",")))
        if unknown := [engine for engine in engines if engine not in ENGINES]:
            raise ValueError(f"there is no engine {unknown[0]!r}; choose from {', '.join(ENGINES)}")
        cases = [replace(case, engines=engines) for case in cases]
    return [replace(case, workload=case.workload.shrunk()) for case in cases] if options.quick else cases


def _measure(cases: list[Case], settings: Settings, versions: dict[str, str]) -> Iterator[CaseResult]:
    with contextlib.closing(Runner(settings)) as runner:
        for case in cases:
            result = runner.run(case)
            versions.update(runner.versions)
            yield result


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    try:
        cases = _cases(options)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(f"{case.name:<32} {', '.join(case.engines)}" for case in cases))
        return 0

    if options.load:
        results = Results.load(options.load)
        names = {case.name for case in cases}
        source = iter([case for case in results.cases if case.name in names or not options.selection])
        results.cases = []
    else:
        rounds, seconds = (2, 0.001) if options.quick else (options.rounds, options.seconds)
        settings = Settings(options.threads, rounds, seconds, options.default_malloc)
        results = Results(machine.describe(), asdict(settings) | {"quick": options.quick})
        source = _measure(cases, settings, results.versions)

    print(tables.HEADER)
    for case in source:
        print("\n".join(tables.case_lines(case)), flush=True)
        results.cases.append(case)
        if options.json:  # After each case, so that an interrupted run keeps its figures.
            results.save(options.json)
    print(f"\n{tables.summary(results)}")
    if options.markdown:
        options.markdown.write_text(tables.markdown(results), encoding="utf-8")
    if options.chart and any(case.timed for case in results.cases):
        from bench.chart import draw  # Matplotlib is slow to import.

        draw(results, options.chart)
    return int(any(t.status == "failed" for case in results.cases for t in case.timings.values()))


if __name__ == "__main__":
    # Leave by an exception, which ends the workers: a suspended one would never notice that we had gone.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with contextlib.suppress(BrokenPipeError):
        sys.exit(main())
    sys.exit(128 + signal.SIGPIPE)
