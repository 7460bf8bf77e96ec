"""Compile the kernels for a card that isn't there: `python -m tests.torch.triton.compile_kernels 80`.

The back end's own calls choose the arguments and Triton specializes on them as on a GPU. Only the launch
is left out. It prints a line of JSON for each kernel that it compiles.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, LazyDict

from rowtensor.lowlevel import rules
from sparse_grad.torch._backend import Bags, Lookup, Rows, Update
from sparse_grad.torch._backend import triton as backend
from sparse_grad.torch._backend.triton import jobs, launching

ADAM = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8}
RMSPROP = {"lr": 0.1, "alpha": 0.9, "eps": 1e-8}
# Between them, every branch of every kernel, every type, and the narrowest and the widest tiles.
TRAININGS = [
    (rules.ADAM, ADAM, torch.float32, 64),
    (rules.ADAM, ADAM | {"amsgrad": True, "weight_decay": 0.1}, torch.float64, 5),
    (rules.RMSPROP, RMSPROP | {"momentum": 0.9, "centered": True}, torch.bfloat16, 1000),
    (rules.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}, torch.float16, 1),
    (rules.SGD, {"lr": 0.1, "weight_decay": 0.1}, torch.float32, 16),
    (rules.ADAGRAD, {"lr": 0.1, "eps": 0}, torch.float32, 128),
    (rules.ROW_WISE_ADAGRAD, {"lr": 0.1, "eps": 1e-8, "weight_decay": 0.1}, torch.float32, 1000),
]


def compile_in_place_of_launching(capability, report):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    launches, warm_up = [], triton.JITFunction.warmup
    CompiledKernel._init_handles = lambda self: None
    CompiledKernel.run = lambda self, *args: launches.append((self, args))

    def compile_and_report(function, *args, grid, **kwargs):
        report(compiled := warm_up(function, *args, grid=grid, **kwargs))
        return compiled

    def queue_both_ways(function, grid, *arguments, **constants):
        """Our short way to a compiled kernel must end as Triton's own does."""
        prepared(function, grid, *arguments, **constants)()
        function[grid](*arguments, **constants, **launching._OPTIONS)
        ours, tritons = ([kernel, *map(comparable, args)] for kernel, args in launches)
        assert ours == tritons, (ours, tritons)
        launches.clear()
        return lambda: None

    prepared, triton.JITFunction.warmup = launching.prepared, compile_and_report
    launching.prepared = jobs.prepared = queue_both_ways


def comparable(argument):
    if isinstance(argument, torch.Tensor):
        return id(argument)
    return argument.get() if isinstance(argument, LazyDict) else argument


def train(algorithm, options, dtype, width):
    rule, weight = algorithm.rule(options, 2), torch.zeros(100, width, dtype=dtype)
    shape, wide = weight.shape[: 1 if rule.row_wise else 2], torch.promote_types(dtype, torch.float32)
    state = {name: torch.zeros(shape, dtype=wide) for name in rule.state}
    store, ids = backend.open_store(weight, state, False), torch.arange(100)
    gradient = Rows(100, ids, weight)
    backend.prepare_updates([Update(weight, store, state, gradient, rule, "defer", "")])()
    backend.look_up([Lookup(weight, store, ids)])
    if algorithm is rules.ADAM:
        backend.pool([Bags(weight, store, ids[None], sample_weights=weight[:, 0][None])])
        backend.catch_up([store], [ids])
    backend.catch_up([store], [None])
    backend.prepare_updates([Update(weight, None, state, weight, rule, "sweep", "")])()


def read_and_sum(dtype, width, mode):
    weight, ids = torch.zeros(100, width, dtype=dtype), torch.arange(100, dtype=torch.int32)
    backend.look_up([Lookup(weight, None, part, wraps=True) for part in (ids, ids[:1], ids[1:])])
    backend.pool([Bags(weight, None, ids, ids[:3], mode=mode)])
    backend.sum_duplicates([Rows(2**31 if mode == "max" else 100, ids.long(), weight)], [dtype])


def describe(compiled):
    ptx = compiled.asm["ptx"]
    facts = {
        "name": compiled.name,
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "bytes": len(compiled.asm["cubin"]),
        "asserts": "__assertfail" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    compile_in_place_of_launching(int(sys.argv[1]), describe)
    for training in TRAININGS:
        train(*training)
    read_and_sum(torch.bfloat16, 64, "mean")
    read_and_sum(torch.float64, 3, "max")
