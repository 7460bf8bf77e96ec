"""Train a model of PyKEEN on a file of triples."""

from pykeen.models import model_resolver
from pykeen.training import SLCWATrainingLoop
from pykeen.triples import TriplesFactory

from bench.scripts import stopwatch


def main() -> None:
    """The loop that PyKEEN's `pipeline` runs, with the batch size that it takes on a CPU."""
    options = stopwatch.parser(__doc__).parse_args()
    triples = TriplesFactory.from_path(options.data)
    model = model_resolver.make(options.model, triples_factory=triples, random_seed=0)
    loop = SLCWATrainingLoop(model=model, triples_factory=triples)
    with stopwatch.timing(model, options):
        loop.train(triples, num_epochs=100, batch_size=256)


if __name__ == "__main__":
    main()
