"""Runs a command of `sparse-grad`, and prints its notices and its result."""

from __future__ import annotations

import json
import sys
import warnings
from argparse import Namespace

from sparse_grad import distributed as dist
from sparse_grad.recsys import DataWarning, DivergedError

from .demo import demo
from .output import say
from .saved import evaluate, predict, recommend
from .train import train

_COMMANDS = {command.__name__: command for command in (demo, train, evaluate, predict, recommend)}


def run(arguments: Namespace) -> None:
    """Carry out a parsed command line. Under `mpiexec` only the first rank prints."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", DataWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"note: {message}")  # type: ignore[misc]
        try:
            result, text = _COMMANDS[arguments.command](arguments)
        except DivergedError:
            if dist.rank() == 0:
                raise
            raise SystemExit(2) from None
    if dist.rank() == 0:
        # Ids that the terminal's encoding lacks are escaped, not an error after all the work.
        encoding = sys.stdout.encoding or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        print(json.dumps(result, allow_nan=False) if arguments.json else text)
