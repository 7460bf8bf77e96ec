"""A short run of the file fuzzer."""

from tests.fuzz.files import fuzz


def test_hostile_files_are_read_or_refused():
    assert set(fuzz(calls=400, seed=0)) == {"read", "read, unusable", "refused"}
