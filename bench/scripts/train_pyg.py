"""Train a knowledge graph embedding of PyTorch Geometric on a file of triples."""

import pandas as pd
import torch
from torch_geometric.nn import kge

from bench.scripts import stopwatch


def main() -> None:
    """The sizes and the loop of PyTorch Geometric's example of these models."""
    options = stopwatch.parser(__doc__).parse_args()
    triples = pd.read_csv(options.data, sep="\t", names=["head", "relation", "tail"], dtype=str)
    ends, nodes = pd.factorize(pd.concat([triples["head"], triples["tail"]]))
    types, relations = pd.factorize(triples["relation"])
    heads, tails = torch.tensor(ends).chunk(2)
    torch.manual_seed(0)
    model = getattr(kge, options.model)(len(nodes), len(relations), hidden_channels=50)
    loader = model.loader(heads, torch.tensor(types), tails, batch_size=1000, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with stopwatch.timing(model, options):
        for _ in range(100):
            for batch in loader:
                optimizer.zero_grad()
                model.loss(*batch).backward()
                optimizer.step()


if __name__ == "__main__":
    main()
