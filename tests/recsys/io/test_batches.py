"""`read_batches` gives the rows of `read_table` a batch at a time, in one pass."""

import gzip
import json
import os
import threading

import pandas as pd
import pytest

from sparse_grad.recsys import DataWarning, read_batches, read_table

LONG = "7" * 100
FILES = {
    "csv": lambda: "user,item,text\n" + "".join(f'{n},{LONG},"a\nb"\n' for n in range(25_000)),
    "jsonl": lambda: "".join(json.dumps({"user": n, "item": LONG}) + "\n" for n in range(25_000)),
    "libsvm": lambda: "".join(f"{n % 2} 1:{LONG} {n + 2}:1\n" for n in range(25_000)),
    "libfm": lambda: "".join(f"{n % 5} {n}:1 {LONG}{n % 7}:1\n" for n in range(25_000)),
    "vw": lambda: "".join(f"{n % 2} |a x:{n} |b {LONG}{' y' * (n % 3)}\n" for n in range(25_000)),
    "mtx": lambda: "%%MatrixMarket matrix coordinate real general\n9 9 25000\n" + f"1 2 0.{LONG}\n" * 25_000,
    "parquet": lambda: pd.DataFrame({"user": range(150_000), "item": "a"}).to_parquet(),
}


@pytest.mark.filterwarnings("ignore:.*the target as a rating")
@pytest.mark.parametrize("kind", FILES)
def test_the_batches_make_up_the_table(tmp_path, kind):
    content = FILES[kind]()
    (path := tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
    reader = read_batches(path)
    batches = list(reader)
    assert len(batches) > 2
    assert {(each.name, *each.frame) for each in batches} == {(str(path), *reader.schema.names)}
    pd.testing.assert_frame_equal(pd.concat(each.frame for each in batches), read_table(path))
    with pytest.raises(ValueError, match="has been read"):
        reader.read()


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)], ids=["plain", "gzip"])
def test_a_pipe_gives_batches_before_it_ends(tmp_path, pack):
    os.mkfifo(path := tmp_path / "pipe")
    data, may_end = pack(b"user,item\n" + b"12345,789\n" * 600_000), threading.Event()

    def write():
        with path.open("wb") as pipe:
            pipe.write(data[:-1000])
            may_end.wait()
            pipe.write(data[-1000:])

    threading.Thread(target=write, daemon=True).start()
    batches = iter(read_batches(path))
    first = next(batches)
    may_end.set()
    assert len(first) + sum(map(len, batches)) == 600_000


def test_batches_keep_the_columns_of_the_first_rows(tmp_path):
    (path := tmp_path / "data").write_text(FILES["jsonl"]() + '{"user": 1, "late": 2}\n')
    with pytest.warns(DataWarning, match="'late' is left out"):
        *_, last = read_batches(path)
    assert last.frame.fillna("-").iloc[-1].to_dict() == {"user": "1", "item": "-"}
    assert list(read_batches(path).read().frame) == ["user", "item", "late"]


def test_skipped_rows_count_over_all_parts(tmp_path):
    for number in range(2):
        (tmp_path / f"part-{number}").write_text("user,item\n1,2\n1,2,3\n3,4\n")
    reader = read_batches(tmp_path, skip_bad_rows=True)
    with pytest.warns(DataWarning, match="skipped 1 row"):
        table = reader.read()
    assert (reader.skipped_rows, table.skip_bad_rows, list(table.frame.index)) == (2, True, [1, 2, 3, 4])


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("is_pipe", [False, True], ids=["file", "pipe"])
@pytest.mark.parametrize("write", ["to_csv", "to_parquet"])
def test_a_dash_is_standard_input(tmp_path, monkeypatch, write, is_pipe, pack):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-").mkdir()
    content = getattr(pd.DataFrame({"user": ["a", "b"], "item": ["c", "d"]}), write)(index=False)
    content = b"read already" + pack(content if isinstance(content, bytes) else content.encode())
    if is_pipe:
        source, sink = os.pipe()
        os.write(sink, content)
        os.close(sink)
    else:
        (source := tmp_path / "data").write_bytes(content)
    with open(source) as stdin:
        os.read(stdin.fileno(), len("read already"))
        monkeypatch.setattr("sys.stdin", stdin)
        [batch] = read_batches("-")
        assert (batch.name, batch.frame.to_numpy().tolist()) == ("standard input", [["a", "c"], ["b", "d"]])
        with pytest.raises(ValueError, match="standard input has no rows"):
            read_table("-")


def test_batches_grow_and_end_where_the_content_says(tmp_path, monkeypatch):
    monkeypatch.setattr("sparse_grad.recsys._io.text.START", 1 << 10)
    monkeypatch.setattr("sparse_grad.recsys._io.delimited._HEIGHT", 300)
    data = b"user,item\n" + b"".join(b"%06d,%s\n" % (n, b"x" * 92) for n in range(5000))
    (tmp_path / "file").write_bytes(data)
    os.mkfifo(tmp_path / "pipe")

    def write():
        with open(tmp_path / "pipe", "wb", buffering=0) as pipe:
            for start in range(0, len(data), 777):
                pipe.write(data[start : start + 777])

    threading.Thread(target=write, daemon=True).start()
    heights = list(map(len, read_batches(tmp_path / "file")))
    assert heights == list(map(len, read_batches(tmp_path / "pipe")))
    assert heights[1] < 200
    assert heights[-2] == pytest.approx(300, abs=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_read_may_end_inside_a_character_or_a_line_end(tmp_path, monkeypatch, encoding, end):
    monkeypatch.setattr("sparse_grad.recsys._io.text.START", 61)
    rows = [["user", "item"]] + [[str(n), "😀é" * (n % 4) + "a"] for n in range(300)]
    (path := tmp_path / "data").write_bytes("".join(",".join(row) + end for row in rows).encode(encoding))
    monkeypatch.setattr("sparse_grad.recsys._io.source.START", 61)
    frame = read_table(path, encoding=encoding)
    assert (frame.to_numpy().tolist(), list(frame.index)) == (rows[1:], list(range(2, 302)))


@pytest.mark.parametrize("line", ['{{"user": 1, "k{}": 2}}\n', "1 1:0.5 1{}:2.5\n"], ids=["jsonl", "libsvm"])
def test_columns_that_keep_coming_get_one_notice(tmp_path, monkeypatch, line):
    monkeypatch.setattr("sparse_grad.recsys._io.text._MOST_LINES", 10)
    (path := tmp_path / "data").write_text("".join(map(line.format, range(50))))
    with pytest.warns(DataWarning, match="left out") as notices:
        assert sum(map(len, read_batches(path))) == 50
    assert len(notices) == 1
