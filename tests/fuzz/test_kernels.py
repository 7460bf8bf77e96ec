from tests.fuzz import kernels


def test_a_short_run():
    outcomes = kernels.run(calls=3000, seed=0)
    for case in kernels.CASES:
        assert outcomes[case.__name__, "right"] > 150
        assert outcomes[case.__name__, "refused"] > 30
