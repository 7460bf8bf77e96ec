"""Train a model of RecBole on a file in which a line is a user's number and their items'."""

import gzip
from pathlib import Path

import numpy as np
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import ModelType, get_model, get_trainer, init_seed
from scipy.sparse import dok_matrix

from bench.scripts import stopwatch

# RecBole 1.2.1 uses names that NumPy and SciPy have dropped.
vars(np).update(float_=np.float64, complex_=np.complex128, unicode_=np.str_)
dok_matrix._update = lambda self, values: self._dict.update(values)


def write_atomic_file(source: Path, target: Path) -> None:
    """RecBole's own format. An item's place in its line stands for the time."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(source, "rt") as lines, target.open("w") as file:
        file.write("user_id:token\titem_id:token\ttimestamp:float\n")
        for user, *items in map(str.split, lines):
            file.writelines(f"{user}\t{item}\t{place}\n" for place, item in enumerate(items))


def main() -> None:
    """The steps of RecBole's quick start, without the evaluation."""
    options = stopwatch.parser(__doc__).parse_args()
    write_atomic_file(options.data, Path("dataset/visits/visits.inter"))
    model_class = get_model(options.model)
    settings: dict[str, object] = {"load_col": {"inter": ["user_id", "item_id", "timestamp"]}}
    if model_class.type == ModelType.SEQUENTIAL:
        settings["train_neg_sample_args"] = None  # Their default loss is a softmax over all items.
    config = Config(options.model, "visits", config_dict=settings)
    init_seed(config["seed"], config["reproducibility"])
    training, _, _ = data_preparation(config, create_dataset(config))
    model = model_class(config, training.dataset)
    trainer = get_trainer(config["MODEL_TYPE"], config["model"])(config, model)
    with stopwatch.timing(model, options):
        trainer.fit(training, saved=False)


if __name__ == "__main__":
    main()
