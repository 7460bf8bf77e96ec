import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.testing import assert_close

import rowtensor as rt
import sparse_grad.torch as sgt

pytestmark = pytest.mark.cpu_backend


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.complex64]
)
@pytest.mark.parametrize("row_shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize("rows", [[], [4, 1, 4]])
def test_round_trip(dtype, row_shape, rows):
    values = torch.randint(9, (len(rows), *row_shape)).to(dtype)
    original = torch.sparse_coo_tensor([rows], values, (6, *row_shape), check_invariants=True)
    converted = sgt.from_torch(original)
    assert converted.indices.tolist() == rows
    np.testing.assert_array_equal(converted.to_dense().astype(complex), original.to_dense().cdouble().numpy())
    assert_close(sgt.to_torch(converted), original)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("shape", "make_sparse"),
    [
        ((4, 3), torch.Tensor.to_sparse),
        ((4, 3), torch.Tensor.to_sparse_csr),
        ((4, 3, 2), lambda t: t.to_sparse(2)),
    ],
)
def test_elements_become_rows(shape, make_sparse):
    dense = torch.zeros(shape)
    dense[1, 2], dense[3, 0] = torch.rand(2, *shape[2:]) + 1
    converted = sgt.from_torch(make_sparse(dense))
    assert converted.coalesce().indices.tolist() == [1, 3]
    np.testing.assert_array_equal(converted.to_dense(), dense.numpy())


def test_the_tensor_owns_its_memory_and_knows_when_it_is_coalesced():
    value = rt.RowTensor([2, 0], np.array([[2.0], [4.0]], ">f4"), (3, 1))
    assert not sgt.to_torch(value).is_coalesced()
    coalesced = value.coalesce()
    converted = sgt.to_torch(coalesced)
    assert converted.is_coalesced()
    assert converted.div_(2).to_dense().tolist() == [[2], [0], [1]]
    assert coalesced.to_dense().tolist() == [[4], [0], [2]]


def test_bad_arguments():
    with pytest.raises(TypeError, match="must be sparse"):
        sgt.from_torch(torch.ones(2))
    with pytest.raises(TypeError, match="must be a Tensor, got list"):
        sgt.from_torch([1])
    with pytest.raises(TypeError, match="must be a RowTensor, got ndarray"):
        sgt.to_torch(np.ones(2))
    with pytest.raises(IndexError, match="7"):
        sgt.from_torch(torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False))
