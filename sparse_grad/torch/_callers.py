"""Telling the user's code from ours and PyTorch's, on the call stack."""

import sys
import threading
import traceback
from types import FrameType

_WRAPPERS = ("torch._compile", "torch._dynamo.eval_frame")
_LIBRARIES = frozenset(("torch", "sparse_grad", "rowtensor", *sys.stdlib_module_names))


def is_users(frame: FrameType) -> bool:
    """A framework's code counts as the user's."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def calling_module() -> str:
    """The module that has called the function that asks, apart from the compiler's wrappers."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") in _WRAPPERS and frame.f_back is not None:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def is_within(module: str) -> bool:
    """Whether any code of that module is running in this thread."""
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(None))


def user_line() -> str:
    """The innermost line of the user's code that is running, as `file:number`."""
    frame = _users_frame(sys._getframe(1))
    if not is_users(frame):  # For a GPU, the backward pass has a thread of its own.
        frame = _users_frame(sys._current_frames().get(threading.main_thread().ident or 0, frame))
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _users_frame(frame: FrameType) -> FrameType:
    while not is_users(frame) and frame.f_back is not None:
        frame = frame.f_back
    return frame
