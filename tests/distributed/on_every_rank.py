"""Runs every `check_*` function of the modules beside it on each rank, so that one launch serves them all.

mpiexec -n 3 python -m tests.distributed.on_every_rank FOLDER [PATTERN]
"""

import importlib
import inspect
import json
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

from sparse_grad import distributed as dist
from sparse_grad.distributed._agreement import share
from sparse_grad.distributed._world import group_of


def collect():
    """Return each check by name, with the least number of ranks that it needs."""
    checks = {}
    for file in sorted(Path(__file__).parent.glob("checks_*.py")):
        for name, check in vars(importlib.import_module(f"tests.distributed.{file.stem}")).items():
            if name.startswith("check_"):
                name, least = f"{file.stem[7:]}.{name[6:]}", getattr(check, "least_ranks", 1)
                for case in getattr(check, "cases", [None]):
                    checks[name if case is None else f"{name}.{case}"] = (
                        check if case is None else partial(check, case),
                        least,
                    )
    return checks


def main(folder, pattern=""):
    warnings.simplefilter("error")
    failures = {}
    for number, (name, (check, least)) in enumerate(collect().items()):
        if dist.size() < least or pattern not in name:
            continue
        scratch = folder / str(number)
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            check(*[scratch][: len(inspect.signature(check).parameters)])
            failures[name] = None
        except BaseException:
            failures[name] = f"rank {dist.rank()}: {traceback.format_exc()}"
            print(name, failures[name], file=sys.stderr)
        # Ranks that go on with a check that failed here meet this note, fail too, and so get back in step.
        while any(note[0] != "next check" for note in share(group_of(None), ["next check", None, {}, None])):
            pass
        (folder / f"{dist.rank()}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
