"""A stand-in for a GPU: a second type of device, with the host's memory and the CPU's operators.

Like CUDA, it refuses to mix its tensors with the CPU's, and can be told to refuse all that waits for it.
Triton's interpreter runs on its tensors, and may touch no other memory.
Importing this registers the device for the rest of the process.
"""

import contextlib
import traceback
import warnings
import weakref
from functools import partial
from numbers import Number

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, TensorType
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor, interpreter_builder

aten = torch.ops.aten
_DENSE, _SPARSE = DispatchKeySet(DispatchKey.CPU), DispatchKeySet(DispatchKey.SparseCPU)
_storages = weakref.WeakSet()


class Module(backend_registration._DummyBackendModule):
    """`torch.fake`: the part of `torch.cuda` that PyTorch, the back end and the tests use."""

    sync_debug_mode = "default"
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    memory_allocated = staticmethod(lambda: sum(storage.nbytes() for storage in _storages))
    current_stream = staticmethod(torch.cpu.current_stream)
    device = contextlib.nullcontext

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = mode


class Guard(torch._C._acc.DeviceGuard):
    def type_(self):
        """If a backward hook has raised, the process would abort here. Print it; a SystemError follows."""
        try:
            torch.is_grad_enabled()  # Any call into C notices the exception.
        except SystemError:
            traceback.print_exc()
        return torch._C._autograd.DeviceType.PrivateUse1


backend_registration._setup_privateuseone_for_python_backend("fake", Module(), device_guard=Guard())
DEVICE = torch.device("fake", 0)


# Memory. A storage of the device points into a CPU storage, its `host`, and keeps that alive.


def _storage_over(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host, storage.resizable = host, lambda: True
    _storages.add(storage)
    return storage


def _new_storage(kind, *args, **kwargs):
    """PyTorch has no allocator for the device, and would crash."""
    if torch.device(kwargs.get("device") or "cpu").type == DEVICE.type:
        return _storage_over(torch.UntypedStorage(*args))
    return torch._C.StorageBase.__new__(kind, *args, **kwargs)


def _placed(tensor, storage, like):
    place = storage, like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_DENSE, tensor, *place)


def _sparse_like(tensor, move):
    parts = move(tensor._indices()), move(tensor._values()), tensor.shape
    return torch.sparse_coo_tensor(*parts, is_coalesced=tensor.is_coalesced(), check_invariants=False)


def _on_host(tensor):
    """A CPU tensor over the same memory."""
    if tensor.device != DEVICE:
        return tensor
    if tensor.is_sparse:
        return _sparse_like(tensor, _on_host)
    storage = tensor.untyped_storage()
    if (host := getattr(storage, "host", None)) is None:  # `torch.save` makes storages from addresses.
        host = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), torch.device("cpu"), len(storage)
        )
    return torch.empty(0, dtype=tensor.dtype).set_(
        host, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _on_device(tensor):
    if tensor.is_sparse:
        return _sparse_like(tensor, _on_device)
    blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _placed(blank, _storage_over(tensor.untyped_storage()), tensor)


def _follow(tensor, twin):
    """An operator may have resized the twin, or given a sparse one other entries."""
    if tensor.is_sparse:
        tensor.data = _on_device(twin)
    elif (tensor.data_ptr(), tensor.shape, tensor.stride()) != (twin.data_ptr(), twin.shape, twin.stride()):
        _placed(tensor, _storage_over(twin.untyped_storage()), twin)


# Operators

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALSO_WAITING = {"_coalesce", "_to_sparse", "_unique", "masked_select", "nonzero"}
_NEED_NO_VALUES = {"set_", "is_set_to", "_nnz", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_"}
_MAKE_SPARSE = {"_sparse_coo_tensor_with_dims_and_tensors", "copy_sparse_to_sparse_"}


def _wait(what):
    if torch.fake.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing operation: {what}")


def _check(op, name, args, kwargs):
    """Raise where CUDA would."""
    if name in ("index", "_index_put_impl_"):
        if args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        if any(index is not None and (index.is_cpu or index.dtype is torch.bool) for index in args[1]):
            _wait("indexing by a mask, or by indices on the CPU")
        if name != "index" and (args[2].is_cpu or hasattr(args[2].untyped_storage(), "is_a_number")):
            _wait("assigning a number to indexed elements, which CUDA copies from the host")
        args = args[0], *args[2:]
    elif name in ("masked_fill_", "index_fill_"):
        if isinstance(args[-1], Tensor) and not args[-1].is_cpu:
            _wait(f"{name}, which reads its value")
    elif (name in _ALSO_WAITING or _WAITING_TAGS.intersection(op.tags)) and "output_size" not in kwargs:
        _wait(name)
    if any(isinstance(x, Tensor) and x.is_cpu and x.dim() for x in tree_leaves((args, kwargs))):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got one on the CPU")


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if op.is_view or name in _NEED_NO_VALUES or name in _MAKE_SPARSE:
        return op.redispatch(
            _SPARSE if name in _MAKE_SPARSE or args[0].is_sparse else _DENSE, *args, **kwargs
        )
    _check(op, name, args, kwargs)
    originals, is_mutable = {}, op._schema.is_mutable

    def twin_of(tensor):
        originals[twin := _on_host(tensor)] = tensor
        return twin

    args, kwargs = tree_map_only(Tensor, twin_of, (args, kwargs))
    if any(
        x.type == TensorType.get() and isinstance(y, Number)
        for x, y in zip(op._schema.arguments, args, strict=False)
    ):
        op = (
            op.overloadpacket
        )  # Python gets a number for a tensor that wrapped one, so choose the overload again.
    results = op(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    for twin, tensor in originals.items():
        if is_mutable and (twin is results or not tensor.is_sparse):
            _follow(tensor, twin)
    return tree_map_only(Tensor, lambda x: originals[x] if x in originals else _on_device(x), results)


def _copy(source, target, non_blocking=False):
    if source.device != target.device and (target.is_cpu or not non_blocking):
        _wait(f"a copy from {source.device} to {target.device}")
    _on_host(target).copy_(_on_host(source))
    return target


def _number(value, **options):
    tensor = _run(aten.scalar_tensor.default, value, **options)
    tensor.untyped_storage().is_a_number = True
    return tensor


@torch.compiler.disable
def _plainly(kernel, *args, **kwargs):
    """A real kernel meets no tensor subclass, no mode, no compiler and no autograd."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        return kernel(*args, **kwargs)


def _autocast(op, *args):
    dtype = torch.get_autocast_dtype("fake")
    with torch.autocast("fake", enabled=False):
        return op(*tree_map_only(Tensor, lambda x: x if x.dtype is torch.float64 else x.to(dtype), args))


def _can_take_data(target, source):
    """PyTorch knows this only of its own devices. Without it, `model.to` would make new Parameters."""
    if target.is_sparse or target.is_meta or source.is_meta:
        return (target.layout, target.device) == (source.layout, source.device)
    return target.layout is source.layout


_operators, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _layout in "", "Sparse":
    for _name in torch._C._dispatch_get_registrations_for_dispatch_key(f"{_layout}CPU"):
        if _name.startswith("aten::"):
            _op = torch._library.utils.lookup_op(_name)
            _operators.impl(_op, partial(_plainly, _run, _op), f"{_layout}PrivateUse1")
_operators.impl("_copy_from", partial(_plainly, _copy), "PrivateUse1")
_operators.impl("scalar_tensor", partial(_plainly, _number), "PrivateUse1")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that PyTorch's own kernel is replaced
    _operators.impl(
        "_has_compatible_shallow_copy_type", partial(_plainly, _can_take_data), "CompositeImplicitAutograd"
    )
_operators.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
for _op in aten.linear.default, aten.matmul.default:
    _operators.impl(_op, partial(_autocast, _op), "AutocastPrivateUse1")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch.UntypedStorage.__new__ = _new_storage


# Triton's kernels


def _launch(executor, args, kwargs):
    """In place of the interpreter's copies to the host. Kernels also get addresses, so check each access."""
    if any(isinstance(x, Tensor) and x.device != DEVICE for x in tree_leaves((args, kwargs))):
        raise ValueError(f"a pointer argument of {executor.fn.__name__} is not on the device")
    spans = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in _storages)
    starts, ends = np.array([(0, 0), *spans], np.uint64).T
    ends = np.maximum.accumulate(ends)

    def checked(access, place_of_mask, *args):
        addresses = args[0].data[np.broadcast_to(args[place_of_mask].data, args[0].data.shape).astype(bool)]
        if (addresses >= ends[starts.searchsorted(addresses, "right") - 1]).any():
            raise RuntimeError("an illegal memory access was encountered")
        return access(interpreter_builder, *args)

    interpreter_builder.create_masked_load = partial(checked, type(interpreter_builder).create_masked_load, 1)
    interpreter_builder.create_masked_store = partial(
        checked, type(interpreter_builder).create_masked_store, 2
    )
    return args, kwargs


GridExecutor._init_args_hst, GridExecutor._restore_args_dev = _launch, lambda *_: None
