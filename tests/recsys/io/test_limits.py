"""Beyond the limits a file is refused in little memory, and below them the work is linear."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sparse_grad.recsys import FactorizationMachine, read_batches
from tests.costs import work_of

CLEAN = b"user,item,rating\n" + b"1,2,3\n" * 1000

# Arrow's own allocators reserve far more addresses than they use, which a cap would count.
UNDER_A_CAP = """
import os, re, resource, sys
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
from sparse_grad.recsys import read_table
read_table(sys.argv[1])
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (200 << 20),) * 2)
for path in sys.argv[2:]:
    try:
        print(len(read_table(path)), "rows")
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
def test_too_much_is_refused_under_a_cap_on_memory(tmp_path):
    cases = {
        "limit of expansion": gzip.compress(CLEAN) + gzip.compress(b"\n" * 10**7) * 100,
        "expansion is 300 times": gzip.compress(CLEAN) + gzip.compress(b"1,2,3\n" * 10**6) * 60,
        "line 1002: longer than the limit": gzip.compress(CLEAN) + gzip.compress(b"x" * 10**7) * 25,
        "line 1002: 4 field": CLEAN + b"1,2,3,4\n" * 2_000_000,
        "line 1002: a quote opens": CLEAN + b'1,2,"3\n' + b"1,2,3\n" * 5_000_000,
        "line 2: a quote opens": b'user,item\n1,"3\n' + b"\n" * 20_000_000,
        "more columns than the limit": b"12," * 5_000_000 + b"1\n",
        "limit of 20,000": json.dumps([{f"k{n}": 1} for n in range(30_000)]).encode(),
        "expands from": b"".join(b"1 %d:0.5\n" % (n % 15_000) for n in range(100_000)),
        "say 4,000,000,000": b"%%MatrixMarket matrix coordinate real general\n9 9 4000000000\n1 1 1\n",
        "for each amount: more columns": b"".join(b"1 |a x:2 %d:2\n" % n for n in range(30_000)),
        "namespace and key: more columns": b"".join(b"1 |a k%d=x\n" % n for n in range(30_000)),
        "2 rows": b"\n".join(
            [b",".join(b"c%d" % n for n in range(2000)), b"1," * 1999 + b"1"]
            + [b""] * 10**6
            + [b"2," * 1999 + b"2"]
        ),
    }
    paths = [tmp_path / str(number) for number in range(len(cases) + 1)]
    for path, content in zip(paths, [CLEAN, *cases.values()], strict=True):
        path.write_bytes(content)
    command = [sys.executable, "-c", UNDER_A_CAP, *paths]
    lines = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3]).splitlines()
    for expected, line in zip(cases, lines, strict=True):
        assert expected in line


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
def test_batches_of_a_pipe_stay_under_the_cap(tmp_path):
    (path := tmp_path / "clean").write_bytes(CLEAN)
    program = UNDER_A_CAP.replace("len(read_table(path))", "sum(map(len, read_batches(path)))")
    program = program.replace("recsys import read_table", "recsys import read_batches, read_table")
    rows = (b"1,2," + b"3" * 995 + b"\n") * 300_000
    command = [sys.executable, "-c", program, path, "/dev/stdin"]
    assert (
        subprocess.check_output(command, input=CLEAN + rows, cwd=Path(__file__).parents[3])
        == b"301000 rows\n"
    )


def test_text_that_parquet_stores_once_counts_each_time(read, monkeypatch):
    monkeypatch.setattr("sparse_grad.recsys._io.rows._ALWAYS_ALLOWED", 1 << 20)
    with pytest.raises(ValueError, match="limit of expansion"):
        read(pd.DataFrame({"item": ["x" * 1000] * 5000}).to_parquet())


def test_the_work_grows_linearly_with_the_columns(read):
    def work(width):
        frame = pd.DataFrame(np.random.default_rng(0).choice(["a", "b"], (12, width))).add_prefix("Feature ")
        content = frame.assign(click=np.arange(12) % 2).to_csv(index=False)
        model = FactorizationMachine(epochs=1)
        return work_of(lambda: model.fit(read(content)).evaluate(read(content.lower())))

    few, more, many = (work(width) for width in (40, 40, 200))
    assert many < 5 * min(few, more)


def test_text_that_parquet_stores_once_comes_in_small_batches_until_it_is_refused(tmp_path):
    pd.DataFrame({"text": pd.Categorical(["x" * 100_000] * 50_000)}).to_parquet(
        tmp_path / "table", store_schema=False
    )
    heights = []
    with pytest.raises(ValueError, match="expands from"):
        heights.extend(map(len, read_batches(tmp_path / "table")))
    assert max(heights) < 500
