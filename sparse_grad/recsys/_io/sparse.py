"""The lines of libsvm, libffm and Vowpal Wabbit, which name their features. A column's name says its share:

feature_NAME      an amount, 0 if it is absent. In a namespace or a field, NAME is SPACE^NAME
field_SPACE_id    the one category of a namespace or a field, or of KEY in KEY=VALUE
field_PLACE_id    the category at that place, from 1, where there are several. PLACE may be SPACE^PLACE
field_SPACE_list  all of them, where their number varies
feature_SPACE^*   the value of these categories, if it is not always 1
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.cells import matches
from .._notices import listed, notify, option, shown
from .rows import Rows, check_shape
from .text import NUMBER, Text

_PAIRS = {"libsvm": rf"\w+:{NUMBER}", "libffm": rf"\w+:\w+:{NUMBER}"}
_VW_HEAD = rf"(?:(?P<label>{NUMBER})\s+(?:(?P<weight>{NUMBER})\s+(?:(?P<base>{NUMBER})\s+)?)?)?"
_VW_HEAD += r"(?:'(?P<tag>[^\s|]*)\s*|(?P<touching>[^\s|]*))"
_VW_SPACE = rf"\|[^\s|:]*(?::{NUMBER})?(?:\s+[^\s|:][^\s|]*)*\s*"
_WORD = r"^(?:(?P<space>[^|:]*)(?::(?P<scale>[^|]*))?\|)?(?:(?P<key>[^:=]+)[=:])?(?P<name>.*)"
_VW = "Vowpal Wabbit's 'label |namespace name:value ...'; its multiclass and bandit labels are not read"
_RATINGS = {"label": "rating", "field_1_id": "user", "field_2_id": "item"}
_DEFAULTS = {"label": "", "weight": "1", "base": "0", "tag": ""}
_FLAGS_AS_COLUMNS = 500


def format_of(lines: pa.Array) -> str | None:
    """The format that most of the `lines` have, if it is one of these."""
    for kind, pair in _PAIRS.items():
        if matches(lines, rf"{NUMBER}(?:\s+{pair})+\s*(?:#.*)?").mean() > 0.5:
            return kind
    # A table between bars has a first cell that touches its bar, or a space after every bar.
    head = r"((shared|[-+.\d][-+.,:\deE]*)\s+)+(\S+ ?)?|('\S* *)?|\S*\|\S* +[^|]* "
    is_vw = matches(lines, rf"({head})\|\S* +[^\s|].*|\S*\|\S* +\pL\w*[:=]\S.*")
    is_vw &= ~matches(lines, r".*\|\s.*\|(\s.*)?")
    return "vw" if is_vw[0] and is_vw.mean() > 0.5 else None


def read_indices(text: Text, kind: str) -> Iterator[Rows]:
    """Lines of a label and then `index:value`, or for libffm `field:index:value`."""
    meaning = f"{kind}'s 'label {'field:' * (kind == 'libffm')}index:value ...'"
    for lines, numbers in text.lines(rf"{NUMBER}(?:\s+{_PAIRS[kind]})*(?:\s*#.*)?", meaning):
        words = pc.ascii_split_whitespace(pc.replace_substring_regex(lines, r"\s*#.*", ""))
        label, pairs = pc.list_element(words, 0), pc.list_slice(words, 1)
        features = pc.replace_substring(pairs.values, ":", "|", max_replacements=int(kind == "libffm"))
        table = pa.table({"label": label, "features": pa.ListArray.from_arrays(pairs.offsets, features)})
        yield Rows(table, numbers, partial(_spread, kind=kind, source=text.name))


def read_vw(text: Text) -> Iterator[Rows]:
    """Lines of `label importance base 'tag |namespace:scale name:value ...`, where only the bar is needed."""
    for lines, numbers in text.lines(f"{_VW_HEAD}(?:{_VW_SPACE})+", _VW):
        parts = pc.split_pattern(lines, "|")
        *head, tag, touching = pc.extract_regex(pc.list_element(parts, 0), f"^{_VW_HEAD}$").flatten()
        groups = pc.list_slice(parts, 1)
        words = pc.ascii_split_whitespace(pc.ascii_rtrim_whitespace(groups.values))
        spaces, names = pc.list_element(words, 0), pc.list_slice(words, 1)
        ones = pc.if_else(matches(names.values, f".*:{NUMBER}"), "", ":1")
        features = _join(spaces.take(pc.list_parent_indices(names)), "|", names.values, ones)
        by_line = pa.ListArray.from_arrays(names.offsets.take(groups.offsets), features)
        table = pa.table([*head, _join(tag, touching), by_line], [*_DEFAULTS, "features"])
        yield Rows(table, numbers, partial(_spread, kind="vw", source=text.name))


def _join(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _spread(table: pa.Table, columns: Sequence[str], lines: pd.Index, kind: str, source: str) -> pa.Table:
    """The label and the like, and the features in `columns`, or in their own if these name none."""
    entries, labels = _entries(table["features"]), pc.unique(table["label"])
    are_ratings = kind == "libsvm" and {"user", "item"} <= set(columns)
    names = [name for name in (_RATINGS if are_ratings else columns) if re.match("feature_|field_", name)]
    if not names:
        names = _columns(entries, len(table), kind, source)
        if are_ratings := kind == "libsvm" and ["label", *names] == list(_RATINGS) and len(labels) > 2:
            notify(f"{source}: taking the target as a rating, and the indices as a user and an item")
        if kind == "vw" and len(names) != 2 and len(labels) > 1 and matches(labels, r"[1-9]\d*").all():
            advice = f"If this is a table between bars, give {option('separator')}"
            raise ValueError(f"{source}: {listed(labels, 3)} are not labels of clicks in {_VW}. {advice}")
    check_shape(len(table), len(names), table.nbytes, f"{source}, with a column for each amount")
    cells = {}
    for name in table.schema.names:
        if name in _DEFAULTS and ((name in columns and name != "label") or pc.max(table[name]).as_py()):
            cells[name] = pc.if_else(pc.equal(table[name], ""), _DEFAULTS[name], table[name])
    cells |= _cells(entries, names, lines, source)
    return pa.table({_RATINGS.get(name, name) if are_ratings else name: cells[name] for name in cells})


def _entries(features: pa.ChunkedArray) -> pd.DataFrame:
    """A row for each `space:scale|key=name:value` in the lists. `space` is "", "space^" or "space^key^"."""
    pairs = pc.split_pattern(pc.list_flatten(features), ":", max_splits=1, reverse=True)
    words, values = (pc.list_element(pairs, k).cast(pa.large_string()).combine_chunks() for k in (0, 1))
    words, numbers = words.dictionary_encode(), values.cast(pa.float64())
    space, scale, key, name = pc.extract_regex(words.dictionary.cast(pa.string()), _WORD).flatten()
    space = pc.utf8_ltrim(pc.replace_substring(_join(space, "^", key, "^"), "^^", "^"), "^")
    texts = {"space": space, "name": name, "amount": _join("feature_", space, name)}
    entries = {label: each.dictionary_encode().take(words.indices) for label, each in texts.items()}
    entries |= {"row": pc.list_parent_indices(features), "is_flag": pc.equal(numbers, 1)}
    if pc.max(scale).as_py():
        scales = pc.if_else(pc.equal(scale, ""), "1", scale).cast(pa.float64()).take(words.indices)
        values = (numbers := pc.multiply(numbers, scales)).cast(values.type)
    table = pa.table(entries | {"value": values, "number": numbers})
    return table.to_pandas(types_mapper={values.type: pd.ArrowDtype(values.type)}.get)


def _columns(entries: pd.DataFrame, n_rows: int, kind: str, source: str) -> list[str]:
    """Columns with room for all `entries`. Categories are names that have no value, or exclude each other."""
    amounts, fields = list[str](), list[str]()
    for space, each in entries.groupby("space", observed=True, sort=False):
        is_one_of_many = bool(space) and each["row"].is_unique and each["name"].nunique() > 1
        is_category = each.groupby("name", observed=True)["is_flag"].transform("all") | is_one_of_many
        counts = np.bincount(each["row"][is_category], minlength=n_rows)
        most, varies = counts.max(), counts.max() > counts.min()
        few = _FLAGS_AS_COLUMNS if varies else most
        if kind == "libsvm" and each["name"][is_category].nunique() <= few:
            is_category, most = is_category & False, 0
        amounts += sorted(each["amount"][~is_category].unique(), key=lambda name: (len(name), name))
        if (each["number"][is_category] != 1).any():
            amounts.append(f"feature_{space}*")
        if (space and most == 1) or (most > 1 and varies and kind != "libsvm"):
            fields.append(f"field_{str(space)[:-1]}_{'id' if most == 1 else 'list'}")
        else:
            fields += [f"field_{space}{place + 1}_id" for place in range(most)]
            if most > 1 and varies:
                notify(f"{source}: lines differ in their number of indices; each place is taken as a field")
    return amounts + fields


def _cells(entries: pd.DataFrame, columns: list[str], lines: pd.Index, source: str) -> dict[str, pa.Array]:
    """The `columns`, each with the entries that its name asks for."""
    is_amount = entries["amount"].isin(columns)
    placed = dict(iter(entries[is_amount].groupby("amount", observed=True)))
    for space, each in entries[~is_amount].groupby("space", observed=True):
        each = each if (single := f"field_{str(space)[:-1]}_id") in columns else each[each["is_flag"]]
        counted = each.groupby("row").cumcount().clip(upper=len(columns)) + 1
        places = dict(iter(each.groupby(counted))) or {1: each}
        placed |= {f"field_{space}{place}_id": part for place, part in places.items()}
        placed |= {single: places[1], f"feature_{space}*": places[1], f"field_{str(space)[:-1]}_list": each}
    cells, is_lost = {}, np.array(entries["number"] != 0)
    for name in columns:
        each, is_field = placed.get(name, entries[:0]), name.startswith("field_")
        values = pa.array(each["name" if is_field else "value"]).cast(pa.string())
        counts = np.diff(starts := np.searchsorted(each["row"], np.arange(len(lines) + 1)))
        is_lost[each.index] = False
        if is_field and name.endswith("_list"):
            cells[name] = pa.ListArray.from_arrays(starts, values)
        elif counts.max() > 1:
            raise ValueError(f"{source}, {lines.name} {lines[counts > 1][0]}: {shown(name)} comes twice")
        else:
            cells[name] = values.take(pa.array(starts[:-1], mask=counts == 0)).fill_null("0" * (not is_field))
    if is_lost.any():
        notify(f"{source}: {shown(entries['amount'][is_lost.argmax()])} has no column; all such are left out")
    return cells
