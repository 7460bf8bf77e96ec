"""Train TorchRec's DLRM on Criteo's click log, in one process."""

from collections.abc import Iterator

import pandas as pd
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models import dlrm
from torchrec.optim import KeyedOptimizerWrapper

from bench.scripts import clicks, stopwatch

WIDTH, BATCH = 16, 256


def batches(log: pd.DataFrame, epochs: int) -> Iterator[Batch]:
    """Shuffled batches, with one id in each bag."""
    counts = torch.tensor(log[clicks.COUNTS].to_numpy(), dtype=torch.float32)
    ids, labels = torch.tensor(log[clicks.CATEGORIES].to_numpy()), torch.tensor(log["Label"].to_numpy())
    for _ in range(epochs):
        for rows in torch.randperm(len(log)).split(BATCH):
            values = ids[rows].T.flatten()
            lengths = torch.ones(len(values), dtype=torch.int32)
            bags = KeyedJaggedTensor.from_lengths_sync(clicks.CATEGORIES, values, lengths)
            yield Batch(counts[rows], bags, labels[rows])


def main() -> None:
    """The model and the loop of TorchRec's examples, unsharded."""
    options = clicks.parser(__doc__).parse_args()
    log = clicks.read(options)
    torch.manual_seed(0)
    tables = [
        EmbeddingBagConfig(int(log[name].max()) + 1, WIDTH, name=name, feature_names=[name])
        for name in clicks.CATEGORIES
    ]
    network = getattr(dlrm, options.model)(
        EmbeddingBagCollection(tables),
        dense_in_features=len(clicks.COUNTS),
        dense_arch_layer_sizes=[512, 256, WIDTH],
        over_arch_layer_sizes=[512, 512, 256, 1],
    )
    model = dlrm.DLRMTrain(network)
    optimizer = KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.Adam)
    with stopwatch.timing(model, options):
        for batch in batches(log, epochs=100):
            optimizer.zero_grad(set_to_none=True)
            loss, _ = model(batch)
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main()
