"""Telling the user's code from ours and PyTorch's, on the call stack."""

import sys
from types import FrameType

_LIBRARIES = frozenset(("torch", "sparse_grad", "rowtensor", *sys.stdlib_module_names))


def is_users(frame: FrameType) -> bool:
    """A framework's code counts as the user's."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def user_line() -> str:
    """The innermost line of the user's code that is running, as `file:number`."""
    frame = sys._getframe(1)
    while not is_users(frame) and frame.f_back is not None:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
