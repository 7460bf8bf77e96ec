from tests.fuzz import kernels, key_index


def test_a_short_run():
    outcomes = kernels.run(calls=4500, seed=0)
    for case in kernels.CASES:
        assert outcomes[case.__name__, "right"] > 150
        assert outcomes[case.__name__, "refused"] > 30


def test_a_key_index_agrees_with_a_dict():
    key_index.run(runs=100, seed=0)
