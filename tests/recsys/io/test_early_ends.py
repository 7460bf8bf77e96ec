"""Batches end with all the rows before a bad one, and none after it."""

import bz2
import gzip
import lzma
import zlib

import pyarrow as pa
import pytest

from sparse_grad.recsys import DataWarning, read_batches

# A heading, and the line of row n, in which n is the first number.
FORMATS = {
    "csv": ("user,item,text\n", "{},7,abc"),
    "crlf": ("user,item,text\r\n", "{},7,abc\r"),
    "semicolons": ("user;item;price\n", "{};7;3"),
    "jsonl": ("", '{{"user": {}, "item": 7}}'),
    "dicts": ("", "{{'user': {}, 'item': 7}}"),
    "libsvm": ("", "{} 1:0.5 2:3"),
    "libffm": ("", "{} 1:1:0.5 2:2:3"),
    "vw": ("", "{} |a x:2 |b y:3"),
    "netflix": ("17:\n", "{},3"),
    "mtx": ("%%MatrixMarket matrix coordinate real general\n9999 9 9999\n", "{} 2 3"),
}
FAULTS = [
    ("csv", b"1,2", "2 field"),
    ("crlf", b"1,2,3,4", "4 field"),
    ("csv", b'1,2,"open', "a quote opens"),
    ("csv", b'1,2,"a" b', "a quote opens"),
    ("csv", b'1,2,"a\n' + b"1,2,3\n" * 9 + b'1,2,3"', "a quote .* look like rows"),
    ("csv", b"user,item,text", "the header comes again"),
    ("semicolons", b"1;2;1.250", "'1.250' .* fraction or thousands"),
    ("jsonl", b'{"user": 1, "item"}', ".* not a JSON object"),
    ("jsonl", b'{"user": 1', ".* not a JSON object"),
    ("jsonl", rb'{"user": "\ud800"}', "a record is not text"),
    ("dicts", b"{'user': f()}", ".* not a Python dict"),
    ("libsvm", b"1 2:x", ".* not libsvm"),
    ("libsvm", b"1 2:3 2:4\n1 1:3 1:4", "'feature_2' comes twice"),
    ("libffm", b"1 2:3", ".* not libffm"),
    ("vw", b"1 x", ".* not Vowpal"),
    ("netflix", b"1,2,3,4", ".* not 'item:'"),
    ("mtx", b"1 10 3", "outside a matrix"),
    *((kind, b"1\xff", "not valid utf-8") for kind in FORMATS),
]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("sparse_grad.recsys._io.text.START", 2048)
    monkeypatch.setattr("sparse_grad.recsys._io.text._MOST_LINES", 150)


def lines_of(kind, numbers):
    return "".join(FORMATS[kind][1].format(n) + "\n" for n in numbers).encode()


def until_the_error(path, message, **options):
    """The first cell of each row that is given."""
    batches = []
    with pytest.raises(ValueError, match=message):
        batches.extend(read_batches(path, **options))
    return [int(cell) for batch in batches for cell in batch.frame.iloc[:, 0]]


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("good", [40, 555])
@pytest.mark.parametrize(("kind", "fault", "message"), FAULTS, ids=[f"{k}: {m}" for k, _, m in FAULTS])
def test_the_rows_before_the_first_fault(tmp_path, kind, fault, message, good):
    heading, before = FORMATS[kind][0], range(1, good + 1)
    # The later faults are of kinds that are looked for sooner.
    after = lines_of(kind, range(1, 4)) + b"?\n\0\n" + lines_of(kind, range(1, 500))
    (path := tmp_path / "data").write_bytes(heading.encode() + lines_of(kind, before) + fault + b"\n" + after)
    line = heading.count("\n") + good + 1
    assert until_the_error(path, f"line {line}: {message}", encoding="utf-8") == list(before)


def test_a_row_is_not_given_if_a_later_line_of_it_is_bad(tmp_path):
    (path := tmp_path / "data").write_bytes(b'user,item\n1,"a\nb"\n\n2,"a\nb\xff"\n3,c\n')
    assert until_the_error(path, "line 6: not valid utf-8", encoding="utf-8") == [1]


def test_half_a_character_of_utf_16_is_a_bad_row(tmp_path):
    content = "user,item\n1,a\n2,\ud800\n3,c\n".encode("utf-16", "surrogatepass")
    (path := tmp_path / "data").write_bytes(content)
    assert until_the_error(path, "line 3: not valid utf-16", encoding="utf-16") == [1]
    with pytest.warns(DataWarning, match="skipped 1 row"):
        assert len(read_batches(path, encoding="utf-16", skip_bad_rows=True).read()) == 2


def test_the_rows_before_too_long_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr("sparse_grad.recsys._io.text.LINE_LENGTH", 1 << 20)
    (path := tmp_path / "data").write_bytes(b"user,item\n1,a\n2," + b"b" * (3 << 20) + b"\n3,c\n")
    assert until_the_error(path, "line 3: longer than the limit", skip_bad_rows=True) == [1]


def arrows_zstd(data):
    """As far as Arrow's own decoder gets."""
    stream, parts = pa.CompressedInputStream(pa.BufferReader(data), "zstd"), []
    with pytest.raises(OSError, match="Truncated"):
        parts.extend(iter(lambda: stream.read(1 << 10), b""))
    return b"".join(parts)


CODECS = {
    "gzip": (lambda data: gzip.compress(data, 1), lambda data: zlib.decompressobj(31).decompress(data)),
    "bzip2": (lambda data: bz2.compress(data, 1), lambda data: bz2.BZ2Decompressor().decompress(data)),
    "xz": (lambda data: lzma.compress(data, preset=0), lambda data: lzma.LZMADecompressor().decompress(data)),
    "zstd": (lambda data: pa.compress(data, "zstd", asbytes=True), arrows_zstd),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("codec", "kind", "count"),
    [*((codec, "csv", 30_000) for codec in CODECS), ("gzip", "csv", 200_000), ("gzip", "jsonl", 300)],
)
def test_the_rows_of_a_packed_file_that_is_cut_short(tmp_path, codec, kind, count):
    pack, unpack = CODECS[codec]
    packed = pack(FORMATS[kind][0].encode() + lines_of(kind, range(count)).replace(b"abc", "é€".encode()))
    (path := tmp_path / "data").write_bytes(packed := packed[: len(packed) * 7 // 8])
    whole = unpack(packed).count(b"\n")
    rows = until_the_error(path, f"line {whole + 1}: the packed data is damaged", skip_bad_rows=True)
    assert rows == list(range(whole - FORMATS[kind][0].count("\n")))


def test_gzip_members_are_joined_and_their_checksums_count(tmp_path):
    members = [
        gzip.compress(b"user,item\n1,a\n"),
        bytes(300_000),
        gzip.compress(b""),
        gzip.compress(b"2,b\n"),
    ]
    (path := tmp_path / "data").write_bytes(content := b"".join(members))
    assert len(read_batches(path).read()) == 2
    for damaged in (content[:-8] + bytes(4) + content[-4:], content[:-3], content + b"and then no gzip"):
        path.write_bytes(damaged)
        assert until_the_error(path, "packed data is damaged")[0] == 1
