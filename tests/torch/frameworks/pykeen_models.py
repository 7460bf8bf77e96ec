"""PyKEEN's models in its `SLCWATrainingLoop`, with a prediction after each of two epochs."""

import inspect
import os
import tempfile
from unittest import mock

import numpy as np

from tests.torch.frameworks import float64

# Importing it makes folders for its downloads, by default in the home directory.
with tempfile.TemporaryDirectory() as _home, mock.patch.dict(os.environ, PYSTOW_HOME=_home):
    from pykeen.models import InductiveERModel, model_resolver
    from pykeen.training import SLCWATrainingLoop, TrainingCallback
    from pykeen.triples import TriplesFactory, TriplesNumericLiteralsFactory

ENTITIES, RELATIONS, TRIPLES = 200, 40, 160

MODELS = sorted(kind.__name__ for kind in model_resolver)
WITH_INVERSE_TRIPLES = {"CompGCN", "ConvE", "NodePiece", "InductiveNodePiece", "InductiveNodePieceGNN"}


class Predict(TrainingCallback):
    def __init__(self, pairs):
        super().__init__()
        self.pairs, self.scores = pairs, []

    def post_epoch(self, epoch, epoch_loss, **_):
        self.scores.append(self.model.predict_t(self.pairs, mode=self.training_loop.mode).detach().flatten())


@float64.for_float()
@float64.in_module("pykeen.nn.message_passing")
def train(name, **settings):
    kind, triples, mode = model_resolver.lookup(name), make_triples(name), None
    if issubclass(kind, InductiveERModel):
        settings["inference_factory"], mode = triples, "training"
    if "embedding_dim" in inspect.signature(kind).parameters:
        settings["embedding_dim"] = 16
    model = kind(
        triples_factory=triples, random_seed=0, **settings
    ).double()  # complex tables ignore the default
    loop = SLCWATrainingLoop(model=model, triples_factory=triples, mode=mode)
    predict = Predict(triples.mapped_triples[:4, :2])
    losses = loop.train(
        triples, num_epochs=2, batch_size=16, callbacks=predict, checkpoint_directory=".", use_tqdm=False
    )
    return model, {"losses": losses, "scores": predict.scores}


def make_triples(name):
    rng = np.random.default_rng(0)
    triples = rng.integers([ENTITIES, RELATIONS, ENTITIES], size=(TRIPLES, 3)).astype(str)
    if "Literal" not in name:
        return TriplesFactory.from_labeled_triples(
            triples, create_inverse_triples=name in WITH_INVERSE_TRIPLES
        )
    literals = np.array([(head, f"size {row % 3}", rng.random()) for row, head in enumerate(triples[:, 0])])
    return TriplesNumericLiteralsFactory.from_labeled_triples(triples, numeric_triples=literals)
