"""Arrays in state dicts that know their table.

State dicts are plain, and users merge, nest and copy them. A checkpoint must still know their layout.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .store import PLAIN, Layout, RowStore


class StoredArray(np.ndarray):
    """A view of a store's rows, or of state for them. A copy keeps the layout, but no result does."""

    layout: Layout = PLAIN
    store: RowStore | None = None
    is_state = False
    entry: str | None = None  # its name in a keyed store's allocator, if it is from there

    @staticmethod
    def rows_of(store: RowStore) -> np.ndarray:
        """The rows of `store`, for a state dict: the array itself, unless it has a layout to tell of."""
        return store.read() if store.layout == PLAIN else stored_view(store.read(), store, False)

    @staticmethod
    def state_of(store: RowStore, array: np.ndarray) -> np.ndarray:
        """An array of state for the rows of `store`, for a state dict."""
        store.read()
        return stored_view(array, store, True)

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, StoredArray) and source.shape == self.shape:
            self.layout = source.layout

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def stored_view(array: np.ndarray, store: RowStore, is_state: bool) -> StoredArray:
    view = array.view(StoredArray)
    view.layout, view.store, view.is_state = store.layout, store, is_state
    return view
