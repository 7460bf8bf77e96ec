"""What release 0.1.0 stored opens whole, and goes on as it did there."""

import json

import numpy as np
import pytest

from tests.released.cases import CASES, FILES, flattened

RESULTS = json.loads((FILES / "results.json").read_text())


@pytest.mark.parametrize("name", RESULTS)
def test_a_stored_file_gives_the_results_of_the_release(name):
    for library in CASES[name].needs:
        pytest.importorskip(library)
    results = flattened(CASES[name].use(FILES / name))
    for label, expected in RESULTS[name].items():
        if np.asarray(expected).dtype.kind == "f":  # BLAS and libm round differently on other processors.
            np.testing.assert_allclose(
                results[label], expected, rtol=1e-4, atol=1e-5, err_msg=label, strict=True
            )
        else:
            assert results[label] == expected, label


def test_every_case_was_run_on_the_release():
    assert list(RESULTS) == list(CASES)
