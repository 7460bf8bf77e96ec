"""A rank of `torchrun -m sparse_grad.torch`. It trains as it was launched, and then in stock PyTorch."""

from torch import distributed
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.ddp.replicas import Replica, assert_same_bits, outcome, train
from tests.torch.ranks import let_small_tables_count

let_small_tables_count()
distributed.init_process_group("gloo")
replica = Replica("wrap")
actual = {"seen": train(replica)} | replica.state()
assert_same_bits(replica.state())
sgt.disable()
assert_close(actual, outcome("wrap")[1], rtol=1e-5, atol=1e-6)
distributed.destroy_process_group()
