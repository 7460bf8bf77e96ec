"""Criteo's integer-encoded click log, prepared alike for DeepCTR and TorchRec."""

import argparse

import numpy as np
import pandas as pd

from bench.scripts import stopwatch

COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments of every script, and the tables' size."""
    parser = stopwatch.parser(description)
    parser.add_argument("--rows", type=int, default=200_000, help="ids are modulo this (default: 200,000)")
    return parser


def read(options: argparse.Namespace) -> pd.DataFrame:
    """The label, the logarithms of the counts, and the ids. An empty cell is 0."""
    log = pd.read_csv(options.data).fillna(0)
    log[COUNTS] = np.log1p(log[COUNTS].clip(lower=0))
    log[CATEGORIES] = log[CATEGORIES].astype(np.int64) % options.rows
    return log
