"""Binds the names in a Rule to those in formulas.pxd, which are the same in capitals."""
from functools import cache

from rowtensor._kernels.formulas cimport DECAY, MAX_STATES, Formula

from rowtensor._kernels import formulas


cdef Formula formula_of(rule) except *:
    return _checked_formula(rule.formula, rule.state)


cdef int read_settings(rule, double* settings) except -1:
    """Fill all MAX_SETTINGS places."""
    cdef int i
    values = rule.settings
    cdef tuple places = _places_of(values._fields, DECAY) if values else ()
    for i in range(DECAY):
        settings[i] = 0
    for i in range(len(places)):
        settings[<int>places[i]] = values[i]
    settings[DECAY] = rule.decay
    return 0


@cache
def _checked_formula(formula, state):
    places = _places_of(state, MAX_STATES)
    if list(places) != sorted(places):
        raise ValueError(f"the state {state} is not in the order of its places in formulas.pxd, {places}")
    if formula.upper() not in formulas.Formula.__members__:
        raise ValueError(f"formulas.pxd has no formula {formula!r}")
    return int(formulas.Formula[formula.upper()])


@cache
def _places_of(names, limit):
    places = []
    for name in names:
        place = getattr(formulas, name.upper(), None)
        if type(place) is not int or place >= limit or place in places:
            raise ValueError(f"formulas.pxd has no place of its own for {name!r} among {names}")
        places.append(place)
    return tuple(places)
