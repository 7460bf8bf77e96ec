"""A small DLRM, and batches for it."""

import torch
from torch import nn

ROWS = (50, 7, 300)
WIDTH = 8


class DLRM(nn.Module):
    def __init__(self, layers=nn, sparse=True, table_dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        options = {"sparse": sparse, "dtype": table_dtype}
        self.fields = nn.ModuleList(layers.Embedding(rows, WIDTH, **options) for rows in ROWS)
        self.history = layers.EmbeddingBag(ROWS[-1], WIDTH, mode="mean", padding_idx=0, **options)
        # Smooth activations, so that a rounding error can't flip a unit and grow.
        self.bottom = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh())
        self.top = nn.Sequential(nn.Linear(WIDTH + 10, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, numbers, ids, history, offsets, labels):
        dense = self.bottom(numbers)
        vectors = [field(ids[:, i]).float() for i, field in enumerate(self.fields)]
        vectors = torch.stack([dense, *vectors, self.history(history, offsets).float()], 1)
        i, j = torch.triu_indices(5, 5, 1)
        logits = self.top(torch.cat([dense, (vectors @ vectors.mT)[:, i, j] / WIDTH], 1))
        return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels)


def batch(seed, size=32):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.stack([torch.randint(rows, (size,), generator=generator) for rows in ROWS], 1)
    lengths = torch.randint(5, (size,), generator=generator)
    history = torch.randint(ROWS[-1], (int(lengths.sum()),), generator=generator)
    numbers = torch.randn(size, 4, generator=generator)
    return numbers, ids, history, lengths.cumsum(0) - lengths, (ids[:, 1] % 2).float()


def train(model, optimizer, batches, clip=None):
    losses = []
    for arguments in batches:
        optimizer.zero_grad()
        loss = model(*arguments)
        loss.backward()
        if clip:
            clip(model.parameters(), 0.1)
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same_weights(model, expected, tolerance=2e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)
