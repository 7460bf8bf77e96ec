"""What `sparse_grad` needs from `rowtensor` beyond its public names.

This is the only other door between the two packages, so that the files behind it can change freely. It is
not for users: it is outside the promise that programs keep working, and any release may change it.
"""

from . import _rules as rules
from ._backlog import EarlyReads
from ._bag import check_bag, planned_bag
from ._blocks import SCRATCH, BlockProgram, Place
from ._checks import as_array, as_ids, as_int, as_values, checked_ids
from ._disk import Directory
from ._dtypes import accumulator, bfloat16, cast, finfo, is_floating, is_half, is_inexact
from ._elementwise import common_dtype
from ._entries import Entries
from ._extras import require
from ._factors import BestItems, RowLists, Sketch, best_of_draws, solve_rows
from ._growing_store import GrowingState
from ._kernels import (
    Addition,
    Opcode,
    Update,
    apply_updates,
    can_change,
    is_held,
    locked,
    short_addition,
    uninterrupted,
)
from ._key_index import distinct
from ._keyed_store import (
    KEYED_INIT,
    MAX_CANDIDATES,
    MAX_ROWS,
    MIN_COUNT,
    NO_ROW,
    STORE_TYPES,
    KeyedStore,
    new_roster,
    no_rows,
)
from ._keys import as_keys, owners_of
from ._layers import add_bias, column_sums, where_positive, worth_a_pass
from ._lookup import LookupPlan, plan_lookup, planned_lookup
from ._lookup import resolve as resolve_ids
from ._measure import Measure, measure
from ._memory import empty, zeros
from ._moved import publish
from ._room import MOST_ROWS
from ._rules import Rule, arguments_of, rule_for
from ._segments import SegmentPlan, planned_segments
from ._step import Step
from ._store import PLAIN, Layout, RowState, RowStore, Shard, as_store, logging_reads, unreplicated_stores
from ._stored_array import StoredArray, stored_rows, stored_state
from ._tenancy import Claim, RowsSoFar, latest
from ._tensors import entries_of, from_entries
from ._threads import join_openmp_team, share_cores
from ._warnings import WARNED_BYTES, DensifyWarning, warn_of_dense_cost

__all__ = [
    "KEYED_INIT",
    "MAX_CANDIDATES",
    "MAX_ROWS",
    "MIN_COUNT",
    "MOST_ROWS",
    "NO_ROW",
    "PLAIN",
    "SCRATCH",
    "STORE_TYPES",
    "WARNED_BYTES",
    "Addition",
    "BestItems",
    "BlockProgram",
    "Claim",
    "DensifyWarning",
    "Directory",
    "EarlyReads",
    "Entries",
    "GrowingState",
    "KeyedStore",
    "Layout",
    "LookupPlan",
    "Measure",
    "Opcode",
    "Place",
    "RowLists",
    "RowState",
    "RowStore",
    "RowsSoFar",
    "Rule",
    "SegmentPlan",
    "Shard",
    "Sketch",
    "Step",
    "StoredArray",
    "Update",
    "accumulator",
    "add_bias",
    "apply_updates",
    "arguments_of",
    "as_array",
    "as_ids",
    "as_int",
    "as_keys",
    "as_store",
    "as_values",
    "best_of_draws",
    "bfloat16",
    "can_change",
    "cast",
    "check_bag",
    "checked_ids",
    "column_sums",
    "common_dtype",
    "distinct",
    "empty",
    "entries_of",
    "finfo",
    "from_entries",
    "is_floating",
    "is_half",
    "is_held",
    "is_inexact",
    "join_openmp_team",
    "latest",
    "locked",
    "logging_reads",
    "measure",
    "new_roster",
    "no_rows",
    "owners_of",
    "plan_lookup",
    "planned_bag",
    "planned_lookup",
    "planned_segments",
    "publish",
    "require",
    "resolve_ids",
    "rule_for",
    "rules",
    "share_cores",
    "short_addition",
    "solve_rows",
    "stored_rows",
    "stored_state",
    "uninterrupted",
    "unreplicated_stores",
    "warn_of_dense_cost",
    "where_positive",
    "worth_a_pass",
    "zeros",
]
