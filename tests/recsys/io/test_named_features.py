"""The lines of Vowpal Wabbit and libffm keep all that they say, in columns that later lines find again."""

import pyarrow as pa
import pytest

from sparse_grad.recsys import DataWarning, FactorizationMachine, read_batches

CASES = {
    "the head of a line": (
        "1 2.5 0.1 'a |x:1 v:2\n-1 b|x v:3\n-1 3 |x v:4\n|x v:5\n1|x v:6",
        {
            "label": ["1", "-1", "-1", "", ""],
            "vw_weight": ["2.5", "1", "3", "1", "1"],
            "vw_base": ["0.1", "0", "0", "0", "0"],
            "vw_tag": ["a", "b", "", "", "1"],  # what touches the bar is the tag
            "feature_x^v": ["2", "3", "4", "5", "6"],
        },
    ),
    "no labels": ("|site a | price:2\n|site b", {"feature_price": ["2", "0"], "field_site_id": ["a", "b"]}),
    "one name in two namespaces": (
        "1 |a x:2 y |b x:3\n0 |b x |a y:0.5",
        {
            "label": ["1", "0"],
            "feature_a^x": ["2", "0"],
            "feature_a^y": ["1", "0.5"],
            "feature_b^x": ["3", "1"],
        },
    ),
    "keys": (
        "1 | site=a city:paris |u url=http://x?q=1\n0 | city:rome",
        {
            "label": ["1", "0"],
            "field_site_id": ["a", ""],
            "field_city_id": ["paris", "rome"],
            "field_u^url_id": ["http://x?q=1", ""],
        },
    ),
    "places and bags": (
        "1 |c a b |w the cat the | g=x g=y\n0 |c d e |w dog\n1 |w |c a e",
        {
            "label": ["1", "0", "1"],
            "field_c^1_id": ["a", "d", "a"],
            "field_c^2_id": ["b", "e", "e"],
            "field_w_list": [["the", "cat", "the"], ["dog"], []],
            "field_g_list": [["x", "y"], [], []],
        },
    ),
    "scales": (
        "1 |m:2 h:1.5 l:2 |w:0.5 a b\n0 |m h:4 |w c",
        {
            "label": ["1", "0"],
            "feature_m^h": ["3", "4"],
            "feature_m^l": ["4", "0"],
            "feature_w^*": ["0.5", "1"],
            "field_w_list": [["a", "b"], ["c"]],
        },
    ),
    "tabs": ("1\t|a\tx\n0\t|a\ty", {"label": ["1", "0"], "field_a_id": ["x", "y"]}),
    "two bars without names": (
        "1 | x:2 | y:3\n0 | x:4 | y:5",
        {"label": ["1", "0"], "feature_x": ["2", "4"], "feature_y": ["3", "5"]},
    ),
    "libffm with words": ("1 ad:a-b:1\n0 ad:c.d:1", {"label": ["1", "0"], "field_ad_id": ["a-b", "c.d"]}),
    "ratings": (
        "5 |u 1 |i 7\n3 |u 2 |i 8",
        {"label": ["5", "3"], "field_u_id": ["1", "2"], "field_i_id": ["7", "8"]},
    ),
    "libffm": (
        "1 0:0:2.5 1:7:1 2:20:0.3 3:31:1 3:32:1\n0 0:0:4 2:21:0.6 3:33:1\n0 1:8:1",
        {
            "label": ["1", "0", "0"],
            "feature_0^0": ["2.5", "4", "0"],
            "feature_2^*": ["0.3", "0.6", "0"],
            "field_1_id": ["7", "", "8"],
            "field_2_id": ["20", "21", ""],
            "field_3_list": [["31", "32"], ["33"], []],
        },
    ),
    "libsvm": (
        "1 1:0.5 7:1 20:1\n0 1:1 8:1 21:1",
        {
            "label": ["1", "0"],
            "feature_1": ["0.5", "1"],
            "field_1_id": ["7", "8"],
            "field_2_id": ["20", "21"],
        },
    ),
}


def columns_of(frame):
    return pa.Table.from_pandas(frame, preserve_index=False).to_pydict()


@pytest.fixture
def read_over(tmp_path):
    def read_over(columns, content, **options):
        (tmp_path / "later").write_text(content)
        return columns_of(read_batches(tmp_path / "later", columns=columns, **options).read().frame)

    return read_over


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
def test_gives_the_columns_and_each_line_alone_finds_them(read, read_over, case):
    content, expected = CASES[case]
    assert columns_of(read(content)) == expected
    for row, line in enumerate(content.split("\n")):
        cells = {name: [each[row]] for name, each in expected.items() if name != "label" or each[row]}
        assert read_over(list(expected), line) == cells


def test_a_line_of_libfm_finds_the_user_and_the_item(read_over):
    columns = ["rating", "user", "item"]
    assert read_over(columns, "0 3:1 9:1") == {"rating": ["0"], "user": ["3"], "item": ["9"]}


def test_features_without_a_column_displace_none_and_get_a_notice(read_over):
    with pytest.warns(DataWarning, match="'feature_3' has no column"):
        found = read_over(["feature_1", "field_1_id"], "1 3:0.5 7:1 8:1")
    assert found == {"label": ["1"], "feature_1": ["0"], "field_1_id": ["7"]}


@pytest.mark.parametrize(
    "heads",
    [("1:0.5 2:1", "1:2 3:0"), ("1:2:0.4", "2:0:0.5"), ("1,3", "2"), ("shared", "0:1:0.5")],
    ids=["costs", "bandit", "several labels", "actions"],
)
def test_other_labels_are_refused_by_name(read, heads):
    with pytest.raises(ValueError, match=r"Vowpal Wabbit's .* lists of labels and bandit labels"):
        read("".join(f"{head} |f a b:2 c d\n" for head in heads))


def test_a_click_model_takes_the_importance_as_a_weight_and_the_tag_as_no_feature(read):
    def rate(importance):
        lines = (f"{n % 2} {importance if n % 2 else 1} 'row{n % 2} |a x{n % 3}\n" for n in range(600))
        frame = read("".join(lines))
        return FactorizationMachine(epochs=10).fit(frame).predict(frame)

    assert rate(1) == pytest.approx(0.5, abs=0.1)
    assert rate(4) == pytest.approx(0.8, abs=0.1)
