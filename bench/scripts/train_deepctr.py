"""Train a model of DeepCTR-Torch on Criteo's click log."""

from unittest import mock

from bench.scripts import clicks, stopwatch

with mock.patch("threading.Thread.start"):  # At import, a thread would ask the network for a version.
    from deepctr_torch import models
    from deepctr_torch.inputs import DenseFeat, SparseFeat


def main() -> None:
    """As in DeepCTR's example of classification."""
    options = clicks.parser(__doc__).parse_args()
    log = clicks.read(options)
    features = [SparseFeat(name, log[name].max() + 1, embedding_dim=8) for name in clicks.CATEGORIES]
    features += [DenseFeat(name) for name in clicks.COUNTS]
    model = getattr(models, options.model)(features, features)
    model.compile("adam", "binary_crossentropy")
    inputs = {feature.name: log[feature.name].to_numpy() for feature in features}
    with stopwatch.timing(model, options):
        model.fit(inputs, log[["Label"]].to_numpy(copy=True), epochs=100)


if __name__ == "__main__":
    main()
