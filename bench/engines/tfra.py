"""TensorFlow Recommenders Addons, under `tf.function`, with `tf.unique` first as its Keras layer does."""

import os
from typing import Any

import tensorflow as tf
import tensorflow_recommenders_addons as tfra
import tf_keras

from bench.harness.trial import Trial
from bench.workloads import EPS, LR
from bench.workloads.keyed import Keyed

VERSION = f"tfra {tfra.__version__}, tensorflow {tf.__version__}"


def keyed(work: Keyed, batches: list[Any]) -> Trial:
    """Clearing keeps the hash tables' capacity, so after the first pass TFRA does not pay for growth."""
    tf.config.threading.set_intra_op_parallelism_threads(int(os.environ["OMP_NUM_THREADS"]))
    dynamic = tfra.dynamic_embedding
    initializer = tf_keras.initializers.RandomNormal(stddev=0.01, seed=0)
    layer = dynamic.keras.layers.Embedding(
        work.width, initializer=initializer, with_unique=True, name="table"
    )
    optimizer = dynamic.DynamicEmbeddingOptimizer(
        tf_keras.optimizers.legacy.Adagrad(LR, initial_accumulator_value=0.0, epsilon=EPS)
    )

    @tf.function
    def step(keys: Any, dout: Any) -> Any:
        with tf.GradientTape() as tape:
            out = layer(keys)
        variables = layer.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(out, variables, dout), variables, strict=True))
        return out

    def clear() -> None:
        layer.params.clear()
        optimizer.get_slot(layer.shadow, "accumulator").params.clear()

    step(tf.constant(next(work.all_keys())), tf.zeros_like(batches[0].dout))  # makes the optimizer's state
    return work.trial(batches, tf.constant, step, clear, layer.params.lookup)
