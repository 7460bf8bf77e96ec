"""The device catches the faults that the CPU hides. On CUDA, these tests show that the fake is true to it."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from tests.torch.devices import DEVICE, no_waits, tensor

pytestmark = pytest.mark.second_device


class WaitsOnTheWayBack(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sum())
    backward = staticmethod(lambda ctx, dout: dout.new_full((3,), dout.item()))


WAITS = {
    "item": lambda x, ids: x.sum().item(),
    "bool": lambda x, ids: bool(x.any()),
    "tolist": lambda x, ids: x.tolist(),
    "to the host": lambda x, ids: x.cpu(),
    "from the host": lambda x, ids: torch.ones(3).to(DEVICE),
    "from a list": lambda x, ids: x.new_tensor([1, 2]),
    "nonzero": lambda x, ids: x.nonzero(),
    "unique": lambda x, ids: ids.unique(),
    "unique_consecutive": lambda x, ids: ids.unique_consecutive(),
    "bincount": lambda x, ids: ids.bincount(),
    "repeat_interleave": lambda x, ids: ids.repeat_interleave(ids),
    "equal": lambda x, ids: x.equal(x * 2),
    "masked_select": lambda x, ids: x.masked_select(x > 1),
    "a mask": lambda x, ids: x[x > 1],
    "indices on the host": lambda x, ids: x[torch.tensor([0, 1])],
    "assigning a number": lambda x, ids: x[None].__setitem__((ids * 0, ids), 0),
    "filling with a tensor": lambda x, ids: x.index_fill(0, ids, x[0]),
    "in the backward pass": lambda x, ids: WaitsOnTheWayBack.apply(x.requires_grad_()).backward(),
}
NO_WAITS = {
    "sort": lambda x, ids: ids.sort(stable=True).indices,
    "a number on the host": lambda x, ids: x * torch.tensor(2.0),
    "an upload": lambda x, ids: torch.ones(3).pin_memory().to(DEVICE, non_blocking=True),
    "indexing": lambda x, ids: x.index_put((ids[:2],), x[ids[1:]]),
    "a known size": lambda x, ids: ids.repeat_interleave(ids, output_size=4),
    "through a view": lambda x, ids: (x[1:].view(2, 1).mul_(2), x)[1],
}
MIXTURES = {
    "add": lambda x, host: x + host,
    "in place": lambda x, host: host.add_(x),
    "cat": lambda x, host: torch.cat([host, x]),
    "index_select": lambda x, host: x.index_select(0, host.long()),
    "a host tensor by the device's indices": lambda x, host: host[x.long()],
}


def inputs(device=DEVICE):
    return torch.arange(3.0, device=device), torch.tensor([2, 0, 2], device=device)


@pytest.mark.parametrize("use", WAITS)
def test_what_waits(use):
    WAITS[use](*inputs())
    arguments = inputs()
    with no_waits(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[use](*arguments)


@pytest.mark.fake_device  # CUDA waits too, but its debug mode doesn't cover sparse tensors.
def test_coalescing_waits():
    x, ids = inputs()
    sparse = torch.sparse_coo_tensor(ids[None], x, (3,), check_invariants=False)
    with no_waits(), pytest.raises(RuntimeError, match="synchronizing"):
        sparse.coalesce()
    assert sparse.coalesce().values().tolist() == [1, 2]


@pytest.mark.parametrize("use", NO_WAITS)
def test_what_does_not_wait(use):
    arguments = inputs()
    with no_waits():
        result = NO_WAITS[use](*arguments)
    assert (type(result), result.device) == (torch.Tensor, DEVICE)
    assert_close(result.cpu(), NO_WAITS[use](*inputs("cpu")).cpu())


@pytest.mark.parametrize("use", MIXTURES)
def test_devices_do_not_mix(use):
    with pytest.raises(RuntimeError, match="same device"):
        MIXTURES[use](inputs()[0], torch.ones(3))


def test_a_model_keeps_its_parameters_when_it_moves():
    layer = torch.nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to(DEVICE).weight is weight
    assert weight.device == DEVICE


def test_memory_is_counted_until_its_last_view_is_gone():
    allocated = torch.get_device_module(DEVICE).memory_allocated
    view = torch.ones(1024, device=DEVICE)[5:]
    before = allocated()
    del view
    assert before - allocated() == 4096


@triton.jit
def copy_four(address, target):
    source = tl.load(address).to(tl.pointer_type(tl.float32))
    tl.store(target + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)))


def test_a_kernel_takes_the_devices_tensors_and_addresses_only():
    source, target = torch.ones(4, device=DEVICE), torch.zeros(4, device=DEVICE)
    address = tensor([source.data_ptr()])
    with no_waits():
        copy_four[1,](address, target)
    assert_close(target, source)
    with pytest.raises(ValueError, match=r"(?i)pointer argument"):
        copy_four[1,](address, target.cpu())


@pytest.mark.fake_device
@pytest.mark.parametrize("fault", ["on the host", "freed", "too short to read", "too short to write"])
def test_a_kernel_may_touch_only_the_devices_live_memory(fault):
    source = torch.ones(
        4 - (fault == "too short to read"), device="cpu" if fault == "on the host" else DEVICE
    )
    target, address = (
        torch.zeros(4 - (fault == "too short to write"), device=DEVICE),
        tensor([source.data_ptr()]),
    )
    if fault == "freed":
        del source
    with pytest.raises(triton.TritonError, match="illegal memory access"):
        copy_four[1,](address, target)
