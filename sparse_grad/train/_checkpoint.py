"""Save and load the state of a training run."""

import os
from typing import Any

from ._restore import Restore
from ._snapshot import Snapshot, with_snapshot


def save(path: str | os.PathLike[str], **parts: Any) -> None:
    """Write the named parts to one safetensors file, without pickle and without copying a table.

    A part has a `state_dict` method, or is a NumPy Generator, or is a dict of arrays, Parameters and JSON
    values. A kill or a full disk leaves the previous file whole, and on return the new one is on disk.
    A step of another thread waits for the save.

        sg.save("run.safetensors", model=model, optimizer=optimizer, step=step, progress={"epoch": 3})
    """
    if "grow" in parts:
        raise TypeError("a part can't be named 'grow', which is an argument of load")
    with_snapshot(parts, lambda snapshot: _of_one_process(snapshot, "save").write(path))


def load(path: str | os.PathLike[str], *, grow: bool = False, **parts: Any) -> None:
    """Fill the named parts, in place, from a file that `save` wrote. Its other parts are not read.

    A dict also gains the keys that it lacks, so an empty one receives all that was saved. With `grow`, an
    array with more rows than were saved keeps its new rows: a warm start on a larger vocabulary.

    A damaged, foreign or mismatched file raises CheckpointError, and leaves every part as it was.
    """

    def restore(snapshot: Snapshot) -> None:
        with Restore(path, _of_one_process(snapshot, "load"), grow) as restoring:
            restoring.apply()

    with_snapshot(parts, restore)


def _of_one_process(snapshot: Snapshot, call: str) -> Snapshot:
    for name, layout in snapshot.layouts.items():
        if layout.is_partial:
            raise ValueError(f"{name} holds only this rank's rows of a sharded table; call dist.{call}")
    return snapshot
