import subprocess
import sys

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import rowtensor as rt

ARROW_TYPES = ["string", "large_string", "string_view", "binary", "large_binary", "binary_view"]
# The first and last code point of each length in UTF-8, and those beside the surrogates.
LETTERS = "a\0\x7f\x80\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff"
TEXTS = [
    "".join(LETTERS[i] for i in np.random.default_rng(n).integers(len(LETTERS), size=n % 23)) + "z" * (n % 3)
    for n in range(600)
]
TEXTS = [text.rstrip("\0") for text in TEXTS]  # NumPy's padded types can't hold a last zero


def oracle(texts):
    hashes = [xxh3_64_intdigest(text.encode() if isinstance(text, str) else text) for text in texts]
    return np.array(hashes, np.uint64).view(np.int64).tolist()


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow")


def test_every_length_agrees_with_xxhash():
    rng = np.random.default_rng(0)
    texts = [rng.bytes(length) for length in [*range(2200), 4095, 4096, 4097, 100_000]]
    assert rt.hash_keys(texts).tolist() == oracle(texts)


@pytest.mark.parametrize("dtype", ["<U", ">U30", "T", "S", object])
def test_numpy_text(dtype):
    array = np.array([text.encode() for text in TEXTS] if dtype == "S" else TEXTS, dtype).reshape(20, 30)
    expected = np.reshape(oracle(TEXTS), (20, 30))
    for part in (np.s_[:], np.s_[::-2, 3:], np.s_[:0], np.s_[4, 5, ...]):
        np.testing.assert_array_equal(rt.hash_keys(array[part]), expected[part], strict=True)
    assert np.array_equal(rt.hash_keys(array.T), expected.T)


def test_numpy_text_that_has_no_key():
    with pytest.raises(ValueError, match=r"texts\[0, 1\].*UTF-8"):
        rt.hash_keys(np.array([["a", "\udc80"]]))
    with pytest.raises(TypeError, match=r"texts\[1\].*null"):
        rt.hash_keys(np.array(["a", None], np.dtypes.StringDType(na_object=None)))
    with pytest.raises(TypeError, match="masked"):
        rt.hash_keys(np.ma.array(["a"]))


@pytest.mark.parametrize("kind", ARROW_TYPES)
def test_arrow_text(pa, kind):
    array, expected = pa.array([None, *TEXTS], getattr(pa, kind)())[1:], oracle(TEXTS)
    assert rt.hash_keys(array).tolist() == expected
    assert rt.hash_keys(array[:0]).shape == rt.hash_keys(pa.chunked_array([], array.type)).shape == (0,)
    assert rt.hash_keys(pa.chunked_array([array[:7], array[:0], array[7:]])[3:]).tolist() == expected[3:]
    coded = pa.DictionaryArray.from_arrays(pa.array([0, 120, 7, 120], pa.int8()), array)[1:]
    assert rt.hash_keys(pa.chunked_array([coded, coded])).tolist() == [expected[i] for i in [120, 7, 120] * 2]
    with pytest.raises(TypeError, match=r"texts\[601\] is null"):
        rt.hash_keys(pa.chunked_array([array, pa.array(["a", None], array.type)]))


def test_a_null_in_a_dictionary_is_refused_only_where_it_is_used(pa):
    coded = pa.DictionaryArray.from_arrays([1, 0], [None, "a"])
    assert rt.hash_keys(coded[:1]).tolist() == oracle("a")
    with pytest.raises(TypeError, match=r"texts\[1\] is null"):
        rt.hash_keys(coded)


@pytest.mark.parametrize("dtype", ["string[pyarrow]", "string[python]", "category", object])
def test_pandas_text(pa, dtype):
    pd = pytest.importorskip("pandas")
    texts = [text.replace("\0", "") for text in TEXTS]  # pandas finds categories as C strings
    column = pd.Series(texts, dtype=dtype)[::-3]
    for given in (column, pd.Index(column), column.array):
        assert rt.hash_keys(given).tolist() == oracle(texts[::-3])
    with pytest.raises(TypeError, match=r"texts\[1\].*null"):
        rt.hash_keys(pd.Series(["a", None], dtype=dtype))


@pytest.mark.parametrize("kind", ARROW_TYPES[:3])
def test_damaged_arrow_arrays_are_not_read_out_of_bounds(pa, kind):
    whole, rng, refused = pa.array(TEXTS[:12], getattr(pa, kind)()), np.random.default_rng(0), 0
    for _ in range(300):
        # Copies of their exact size, so that AddressSanitizer sees a read past the end.
        buffers = [np.frombuffer(buffer, np.uint8).copy() for buffer in whole.buffers()[1:]]
        array = pa.Array.from_buffers(whole.type, len(whole), [None, *map(pa.py_buffer, buffers)])
        words = buffers[0].view(np.int32)
        words[rng.integers(len(words))] = rng.choice([-1, -(2**31), 2**31 - 1, 1, 13, len(buffers[1]) + 1])
        try:
            keys = rt.hash_keys(array)
        except ValueError as error:
            refused += "outside the buffers" in str(error)
            with pytest.raises(pa.ArrowException):
                array.validate(full=True)
        else:
            assert (keys == oracle(TEXTS[:12])).sum() >= 10
    assert refused > 50


@pytest.mark.parametrize("code", [-1, 2, 2**40])
def test_a_code_outside_its_dictionary_is_refused(pa, code):
    with pytest.raises(ValueError, match=r"texts\[1\] lies outside"):
        rt.hash_keys(pa.DictionaryArray.from_arrays([0, code], pa.array(["a", "b", "c"])[:2], safe=False))


def test_hashing_imports_neither_arrow_nor_pandas():
    code = "import sys, rowtensor as rt; rt.hash_keys('a'); assert not {'pyarrow', 'pandas'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
