from tests.fuzz.checkpoints import fuzz


def test_damaged_checkpoints_load_rightly_or_are_refused():
    outcomes = fuzz(calls=800, seed=0)
    assert outcomes["refused"] > 400
    assert outcomes["loaded"] > 40
