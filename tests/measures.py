"""The uncertainty measures as rows of the table, and the class losses on rows long enough to take another path."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np

import jaxobj as jo
from tests.table import Case, K, ce, dot, focal, normal, real, sigmoid, softmax


def entropy(p):
    return -sum(x * mp.log(x) for x in p)


def mixed(parts):
    """All three parts of an `Uncertainty` in one number, so that an error in any of them shows."""
    return parts[0] + 2 * parts[1] + 5 * parts[2]


def split(members):
    total = entropy([sum(column) / len(members) for column in zip(*members, strict=True)])
    aleatoric = sum(map(entropy, members)) / len(members)
    return mixed([total, aleatoric, total - aleatoric])


def regression(means, log_scales, _):
    aleatoric, epistemic = sum(mp.exp(2 * s) for s in log_scales) / K, dot(means, means) / K - (sum(means) / K) ** 2
    return mixed([aleatoric + epistemic, aleatoric, epistemic])


def coin(z):
    return [sigmoid(z), sigmoid(-z)]


def parts(count):
    def draw(rng, *shape):
        drawn = tuple(normal(rng, *shape, K) for _ in range(count))
        return drawn if count > 1 else drawn[0], np.zeros(shape, np.float32)

    return draw


def long_rows(rng, *shape):
    return 2 * normal(rng, *shape, 130), rng.integers(0, 130, shape, np.int32)


MEASURES = {
    "entropy": Case(lambda z, _: jo.entropy(z), lambda z, _: entropy(softmax(z)), parts(1)),
    "multilabel_entropy": Case(
        lambda z, _: jo.multilabel_entropy(z), lambda z, _: sum(entropy(coin(x)) for x in z), parts(1)
    ),
    "gaussian_entropy": Case(lambda s, _: jo.gaussian_entropy(s), lambda s, _: s + mp.log(2 * mp.pi * mp.e) / 2, real),
    "log_posterior": Case(
        lambda z, _: jo.log_posterior(*z)[..., 1],
        lambda a, b, _: mp.log(softmax([x + y for x, y in zip(a, b, strict=True)])[1]),
        parts(2),
    ),
    "classification_uncertainty": Case(
        lambda z, _: mixed(jo.classification_uncertainty(jnp.stack(z))),
        lambda a, b, _: split([softmax(a), softmax(b)]),
        parts(2),
    ),
    "multilabel_uncertainty": Case(
        lambda z, _: mixed(jo.multilabel_uncertainty(jnp.stack(z))),
        lambda a, b, _: sum(split([coin(x), coin(y)]) for x, y in zip(a, b, strict=True)),
        parts(2),
    ),
    "regression_uncertainty": Case(
        lambda z, _: mixed(jo.regression_uncertainty(*(jnp.moveaxis(x, -1, 0) for x in z))), regression, parts(2)
    ),
}
LONG_ROWS = {
    "cross_entropy-long": Case(jo.cross_entropy, ce, long_rows),
    "focal-long": Case(jo.focal, focal, long_rows),
}
