"""Fuzz the file reader: `python -m tests.fuzz.files --calls N --seed S`.

Each call writes a table in a random dialect. Left whole, it must read back cell for cell and line for line.
Damaged, it must be refused with a ValueError that names the file, or give a table that accounts for every
line. A third of the calls write the other formats, and some skip bad rows or ask for types. What is read
goes on to the models' checks of their columns.
"""

import argparse
import csv
import gzip
import io
import json
import lzma
import random
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from sparse_grad import recsys
from sparse_grad.recsys import read_batches

IDS = ["007", "7", "ann", "Zoë", "a b", "x,y", "x;y", 'say "hi"', "two\nlines", "#tag", "NA", str(2**64 - 1)]
NUMBERS = ["0", "1", "4.5", "-2", "1e-3", "10"]
HOSTILE = [
    *(b'"', b'""', b",", b";", b"\t", b"::", b"|", b"\n", b"\r", b" ", b"\0", b"\x1f", b"#", b"sep=,\n"),
    *(b"\xff", b"\xff\xfe", b"\xef\xbb\xbf", b"\xc3", b"\xed\xa0\x80", b"\xe2\x80\xa8", b"\x1f\x8b", b"PAR1"),
    *(b"NaN", b"inf", b"1e999", b"1,234", b"1.234", b"-", b"true", b"9" * 400, "٣²".encode(), b"\nTotal"),
    *(
        b"\\",
        b'\\"',
        b":",
        b"{",
        b"}",
        b"[" * 2000,
        b"]",
        b"'",
        b"\\ud800",
        b"null",
        b"%",
        b"\n7:\n",
        b" 1:1",
        b" |a:2 b=c",
        b"^",
        b"=",
        b")",
    ),
]


NAMED_FEATURES = {
    "libsvm": ("{} 1:{} 4:{}", ["feature_1", "feature_4"]),
    "libffm": ("{} 0:1:{} 7:{}:1", ["feature_0^1", "field_7_id"]),
    "vw": ("{} |n a:{} | b={}", ["feature_n^a", "field_b_id"]),
}


def random_table(rng):
    names = rng.choice([["user", "item", "rating"], ["Item ID", "USER", "stars", "label"]])
    pools = [IDS, IDS, NUMBERS, ["0", "1"]][: len(names)]
    pools = [rng.sample(pool, rng.randint(1, len(pool))) for pool in pools]
    return names, [[rng.choice(pool) for pool in pools] for _ in range(rng.choice([1, 2, 5, 30]))]


def as_text(rng, names, rows):
    """The bytes of a text file, and the line on which each row starts."""
    text, lines = io.StringIO(), []
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator="\n")
    text.write(rng.choice(["", "", "\n", "A title\n\n", "# exported today\n"]))
    writer.writerow(names)
    for row in rows:
        text.write(rng.choice(["", "", "", "\n", " \n"]))
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow(row)
    content = text.getvalue().replace("\n", rng.choice(["\n", "\n", "\r\n", "\r"]))
    return content.encode(rng.choice(["utf-8"] * 4 + ["utf-8-sig", "utf-16", "utf-32", "latin-1"])), lines


def as_parquet(names, rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(list(zip(*rows, strict=True)), names), buffer)
    return buffer.getvalue(), list(range(1, len(rows) + 1))


def in_another_format(rng):
    """The bytes of a file in one of the field's formats, and its names and rows."""
    rows = [[str(user), str(rng.randint(20, 29)), "12345"[user % 5]] for user in range(1, rng.randint(5, 12))]
    names = ["user", "item", "rating"]
    kind = rng.choice(["json", "jsonl", "dicts", "tuples", "mtx", "netflix", "lists", *NAMED_FEATURES])
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if kind == "json":
        lines = [json.dumps(records, indent=rng.choice([None, 1]))]
    elif kind in ("jsonl", "dicts"):
        lines = map(json.dumps if kind == "jsonl" else repr, records)
    elif kind == "tuples":
        lines, names = [repr(tuple(row)) for row in rows], ["1", "2", "3"]
    elif kind == "mtx":
        lines = ["%%MatrixMarket matrix coordinate real general", f"12 30 {len(rows)}", *map(" ".join, rows)]
        rows = [[float(cell) for cell in row] for row in rows]
    elif kind == "netflix":
        lines = [f"{item}:\n{user},{rating}" for user, item, rating in rows]
    elif kind == "lists":
        met = {user: [str(item) for item in range(int(rating))] for user, _, rating in rows}
        lines = [" ".join([user, *items]) for user, items in met.items()]
        names, rows = ["user", "item"], [[user, item] for user, items in met.items() for item in items]
    else:
        rows = [[str(int(user) % 2), *rest] for user, *rest in rows]
        pattern, features = NAMED_FEATURES[kind]
        lines, names = [pattern.format(*row) for row in rows], ["label", *features]
    return "\n".join(lines).encode(), names, rows


def damaged(rng, data):
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, length = rng.randint(0, len(data)), rng.choice([0, 0, 1, 1, 3, 40, len(data)])
        filler = rng.choice([b"", rng.randbytes(min(length, 40)), rng.choice(HOSTILE), rng.choice(HOSTILE)])
        data = data[:at] + filler + data[at + length :]
    return data


def check_no_line_is_lost(frame, data):
    """In plain ASCII without quotes, each line below the first row that has a letter or digit is a row."""
    if frame.index.name == "line" and data.isascii() and b"\0" not in data and b'"' not in data:
        filled = {n for n, line in enumerate(data.splitlines(), 1) if any(chr(c).isalnum() for c in line)}
        assert {n for n in filled if n > frame.index[0]} <= set(frame.index)


def one_call(rng, path):
    names, rows = random_table(rng)
    data, lines = as_parquet(names, rows) if rng.random() < 0.1 else as_text(rng, names, rows)
    if rng.random() < 0.33:
        (data, names, rows), lines = in_another_format(rng), None
    is_whole = rng.random() < 0.3
    if rng.random() < 0.1:
        data = rng.choice([gzip, lzma]).compress(data)
    if not is_whole:
        data = damaged(rng, data)
    path.write_bytes(data)
    skip = rng.random() < 0.2
    try:
        reader = read_batches(path, skip_bad_rows=skip)
        table = rng.choice([reader.read, lambda: max(reader, key=len)])()  # so small a file is one batch
        frame = table.frame
        if not is_whole and rng.random() < 0.2:
            recsys.read_table(path, skip_bad_rows=skip, typed=True)
    except ValueError as error:
        if is_whole or str(path) not in str(error):
            raise
        return "refused"
    if is_whole:
        assert (list(frame), frame.to_numpy().tolist()) == (names, rows)
        assert lines in (None, list(frame.index))
    if lines and not reader.skipped_rows:
        check_no_line_is_lost(frame, data)
    model = rng.choice([recsys.MatrixFactorization, recsys.BPR, recsys.FactorizationMachine])()
    try:
        prepared = model.prepare(recsys.Table(frame, name=str(path), skip_bad_rows=skip))
    except ValueError as error:
        if type(error) is not ValueError or str(path) not in str(error):
            raise
        return "read, unusable"
    assert len(prepared) == len(frame) or (skip and len(prepared) > 0)
    assert prepared.targets is None or np.isfinite(prepared.targets).all()
    return "read"


def fuzz(calls, seed):
    """Count the outcomes. Call n of a seed is the same in every run."""
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", recsys.DataWarning)
        path = Path(folder, "table")
        for call in range(calls):
            try:
                outcomes[one_call(random.Random(f"{seed}/{call}"), path)] += 1
            except Exception as error:
                raise AssertionError(
                    f"call {call} of seed {seed}, on {path.read_bytes()[:2000]!r}"
                ) from error
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(dict(fuzz(arguments.calls, arguments.seed)))
