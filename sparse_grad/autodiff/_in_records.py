"""Parameters that a Module holds only in a record: a dataclass, a UserDict or a deque.

Release 0.1 passed over them, so its programs list them by hand, as in ``model.parameters() + [config.w]``.
Such a list now has them twice. This tells the Module's entry from the program's, which is the one to keep:
stored state is numbered by it, and it may be in a group of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from rowtensor.lowlevel import RowStore

from ._parameter import Parameter

# For the store of each, the ids of all that `parameters()` last listed with it.
_listings: WeakKeyDictionary[RowStore, tuple[int, ...]] = WeakKeyDictionary()


def note_listing(listed: Sequence[Parameter], in_records: Iterable[Parameter]) -> None:
    """Note what a Module has listed, and which of those it holds only in records."""
    _listings.update(dict.fromkeys([param._store for param in in_records], tuple(map(id, listed))))


def newly_listed(items: Sequence[Any]) -> tuple[list[int], list[int]]:
    """Return the positions that release 0.1 would not have listed: the repeats, and then the others."""
    repeats: list[int] = []
    others: list[int] = []
    ids = tuple(map(id, items))
    for first, item in enumerate(items):
        listing = _listings.get(item._store) if isinstance(item, Parameter) else None
        if listing is None or id(item) not in listing or ids.index(id(item)) < first:
            continue
        places, before = [i for i, other in enumerate(ids) if other == id(item)], listing.index(id(item))
        # If the program took the Module's list apart, it is likely to have added its own entry afterwards.
        place = next((i for i in places if ids[i - before :][: len(listing)] == listing), first)
        (repeats if len(places) > 1 else others).append(place)
    return sorted(repeats), others
