"""Vowpal Wabbit's command, on rows that were put in its own format beforehand."""

import string
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bench.harness.command import run_module
from bench.harness.trial import Job, Unsupported
from bench.workloads.online import OnePass

VERSION = f"Vowpal Wabbit {version('vowpalwabbit')}"


def lines(block: pa.Table) -> list[str]:
    """A feature for each cell that is not empty: a letter for its column, and its value.

    A count's value is its bin, twice its logarithm rounded down. That gives a lower loss than the logarithm
    as an amount.
    """
    parts = [pc.if_else(pc.equal(block["label"], 1), "1 |", "-1 |")]
    for number, name in enumerate(block.column_names[1:]):
        values = block[name]
        if name.startswith("I"):
            logarithms = pc.multiply(pc.sign(values), pc.log1p(pc.abs(values)))
            values = pc.floor(pc.multiply(logarithms, 2)).cast(pa.int32())
        parts.append(pc.binary_join_element_wise(string.ascii_letters[number], values.cast(pa.string()), ""))
    return pc.binary_join_element_wise(*parts, " ", null_handling="skip").to_pylist()


def _write(path: str, blocks: Iterable[pa.Table]) -> None:
    with open(path, "w") as file:
        for block in blocks:
            file.write("\n".join(lines(block)) + "\n")


def _vw(*arguments: str) -> dict[str, float]:
    return run_module("vowpalwabbit", "--quiet", "--loss_function", "logistic", *arguments).figures


def one_pass(work: OnePass, batches: list[Any]) -> Job:
    """A logistic regression. The loss is computed here, from the log-odds that it predicts."""
    if work.max_rows:
        raise Unsupported("its table has a fixed size")
    test = list(work.blocks(is_test=True))
    _write("log-training.vw", work.blocks(is_test=False))
    _write("log-test.vw", test)
    signs = 2.0 * pa.concat_tables(test)["label"].to_numpy() - 1

    def score() -> dict[str, float]:
        _vw("-d", "log-test.vw", "-i", "log-model", "--testonly", "-p", "log-predictions")
        return {"log loss": np.logaddexp(0, -signs * np.loadtxt("log-predictions")).mean()}

    return work.job(lambda: _vw("-d", "log-training.vw", "-f", "log-model", *work.vw_options), score)
