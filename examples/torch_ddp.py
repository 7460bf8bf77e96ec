"""Train a PyTorch matrix factorisation on several processes, which exchange only the rows that they look up.

    torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py

Without the call of `accelerate` it is plain PyTorch, and trains to the same weights.
"""

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import sparse_grad.torch as sgt

N_USERS, N_ITEMS, DIM = 200_000, 50_000, 16


class Factorisation(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(N_USERS, DIM), nn.Embedding(N_ITEMS, DIM)
        self.offset = nn.Parameter(torch.zeros(()))
        for table in self.users, self.items:
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users, items):
        return self.offset + (self.users(users) * self.items(items)).sum(1)


def batches(seed, steps=100, size=500):
    """Made-up ratings, in which a few users and items are far more frequent than the rest."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        users, items = ((n ** torch.rand(size, generator=generator)).long() - 1 for n in (N_USERS, N_ITEMS))
        yield users, items, 3 + users.sin() * items.cos()


def main():
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    model = DistributedDataParallel(Factorisation())
    optimizer = sgt.accelerate(model, torch.optim.AdamW(model.parameters(), lr=0.02))
    for number, (users, items, ratings) in enumerate(batches(seed=rank), 1):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(users, items), ratings)
        loss.backward()
        optimizer.step()
        if rank == 0 and number % 20 == 0:
            print(f"step {number}: loss {loss.item():.5f}")
    if rank == 0:
        print(sgt.report(model))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
