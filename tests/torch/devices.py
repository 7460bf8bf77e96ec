"""Where the tests put their tables, which `pytest --tables-on` chooses before it collects them."""

import functools
import os
from contextlib import contextmanager
from importlib import import_module

import pytest
import torch

DEVICE = torch.device("cpu")


def put_tables_on(place):
    """Give the tables to the Triton back end. The fake device and CUDA differ only here."""
    global DEVICE
    os.environ["TRITON_INTERPRET"] = "0" if place == "cuda" else "1"
    if place != "cuda":
        _hasten_the_interpreter()
    if place == "interpreter":
        os.environ["ROWTENSOR_TORCH_BACKEND"] = "triton"
    elif place == "fake":
        DEVICE = import_module("tests.torch.fake_device").DEVICE
        backends = import_module("sparse_grad.torch._backend").backends
        backends[DEVICE] = import_module("sparse_grad.torch._backend.triton")
    elif torch.cuda.is_available():
        DEVICE = torch.device("cuda", torch.cuda.current_device())
    else:
        raise pytest.UsageError(f"--tables-on cuda: PyTorch {torch.__version__} finds no GPU")


def _hasten_the_interpreter():
    """It would patch Triton's language at each call, and check sums for overflow, which we switch off."""
    interpreter = import_module("triton.runtime.interpreter")
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda scope: None
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def tensor(values, **options):
    return torch.tensor(values, device=DEVICE, **options)


def on_the_cpu(*values):
    """A case of a test that needs CPU tensors: for NumPy, say, or for a bad id, which ends a CUDA context."""
    return pytest.param(*values, marks=pytest.mark.cpu_tensors)


def cases(names, cpu_only):
    return [on_the_cpu(name) if name in cpu_only else name for name in names]


@contextmanager
def no_waits():
    """A block in which it is an error to make the host wait for the device."""
    module = torch.get_device_module(DEVICE)
    module.set_sync_debug_mode("error")
    try:
        yield
    finally:
        module.set_sync_debug_mode("default")
