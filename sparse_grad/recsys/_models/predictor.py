"""From rows or records to the probability of a click."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from .._columns.dataset import Dataset
from .._columns.features import Encoder, Inputs
from .._columns.keys import KeyedInputs, key_encoder
from .._notices import notify, shown
from .click_network import ClickNetwork
from .learner import Learner

_BLOCK_ROWS = 4096
_ROWS_TO_NOTICE = 20  # that fewer hold only new categories is usual
_COLUMNS_TO_NOTICE = 12


class Predictor(NamedTuple):
    """The parts of a model that one request uses. They fit together, even if the model gets others."""

    encoder: Encoder
    network: ClickNetwork
    learner: Learner | None = None  # if the network's tables are keyed

    def encoded(self, data: Dataset, quiet: bool = False) -> Inputs | KeyedInputs:
        """The network's inputs. Unless `quiet`, many categories outside the vocabulary get a notice."""
        if self.learner:
            return self.learner.keying(data.features)
        inputs = self.encoder(data.features)
        return inputs if quiet else self._with_notice(inputs)

    def of_records(self, records: Sequence[Mapping[Any, Any]]) -> Inputs | KeyedInputs | None:
        """As `encoded`, in far less time, or None unless the records are plain."""
        keying = key_encoder(self.encoder)
        inputs = keying.of_records(records)
        return inputs if inputs is None or self.learner else self._with_notice(keying.as_rows(inputs))

    def __call__(self, inputs: Any) -> np.ndarray:
        logits = np.empty(len(inputs.ranks))
        for start in range(0, len(logits), _BLOCK_ROWS):
            part = inputs.part(block := slice(start, start + _BLOCK_ROWS))
            logits[block] = self.learner.logits(part) if self.learner else self.network(*part)
        return expit(logits)

    def _with_notice(self, inputs: Inputs) -> Inputs:
        if (n_rows := len(inputs.ids)) >= _ROWS_TO_NOTICE:
            for name, count in list(self.encoder.strange_columns(inputs).items())[:_COLUMNS_TO_NOTICE]:
                notify(
                    f"in {count:,} of {n_rows:,} rows, training saw no value of {shown(name)} like theirs "
                    "often enough; these new categories are taken as rare ones"
                )
        return inputs
