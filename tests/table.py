"""Every loss, with its textbook formula in mpmath, a way to draw data, and its hard inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import mpmath as mp
import numpy as np
import pytest

import jaxobj as jo
from jaxobj.losses.zero_inflated import ZeroInflated

mp.mp.dps = 150
K = 4


def exported(loss):
    """The public function that a loss is, or came from."""
    return jo.zero_inflated if isinstance(loss, ZeroInflated) else getattr(loss, "func", loss)


class Case(NamedTuple):
    loss: Callable
    oracle: Callable  # of one example: (*parts, target)
    draw: Callable  # (rng, *shape) -> prediction, target
    edges: tuple = ()  # (*parts, target)
    bad_target: Any = None
    rtol: float = 1e-5
    legal: Callable = lambda prediction: prediction  # any numbers as a valid prediction

    @property
    def function(self):
        return exported(self.loss)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def real(rng, *shape):
    return 2 * normal(rng, *shape), normal(rng, *shape)


def fractions(rng, *shape):
    return 3 * normal(rng, *shape), rng.choice(np.float32([0, 1, 0.25, 0.9]), shape)


def signs(rng, *shape):
    return 2 * normal(rng, *shape), rng.integers(-1, 2, shape, np.int32)


def indices(rng, *shape):
    return 2 * normal(rng, *shape, K), rng.integers(0, K, shape, np.int32)


def distributions(rng, *shape):
    return 2 * normal(rng, *shape, K), (rng.multinomial(16, [0.7, 0.1, 0.1, 0.1], shape) / 16).astype(np.float32)


def located(rng, *shape):
    return (2 * normal(rng, *shape), normal(rng, *shape) / 2), normal(rng, *shape)


def counts(rng, *shape):
    return normal(rng, *shape), rng.poisson(2, shape).astype(np.float32)


def amounts(rng, *shape):
    return normal(rng, *shape), np.exp(normal(rng, *shape))


def with_concentration(draw):
    def drawn(rng, *shape):
        log_mean, target = draw(rng, *shape)
        return (log_mean, normal(rng, *shape)), target

    return drawn


def mixture(rng, *shape):
    return (normal(rng, *shape, K), *located(rng, *shape, K)[0]), normal(rng, *shape)


def intervals(rng, *shape):
    """In turn: open above, a point, open below, narrow, wide, and across the location."""
    prediction, y = located(rng, *shape)
    kind = np.arange(y.size).reshape(shape) % 6
    y = np.where(kind == 5, prediction[0], y)
    below, above = np.float32([[0, 0, np.inf, 0, 1, 1], [np.inf, 0, 0, 0.05, 1, 2]])[:, kind]
    return (np.where(kind == 5, y, prediction[0] / 2), prediction[1] / 2), (y - below, y + above)


def cumulative(rng, *shape):
    logits = np.cumsum(0.25 + np.abs(normal(rng, *shape, K)), -1) - 2 + normal(rng, *shape, 1)
    return logits, np.arange(np.prod(shape), dtype=np.int32).reshape(shape) % (K + 1)


def increasing(logits):
    logits = np.sort(logits)
    return logits + np.abs(logits) * np.arange(logits.shape[-1], dtype=np.float32) / 1e6


def with_extra_zeros(draw):
    def drawn(rng, *shape):
        prediction, target = draw(rng, *shape)
        target[1::3] = 0
        return (2 * normal(rng, *shape), prediction), target

    return drawn


def sigmoid(z):
    return 1 / (1 + mp.exp(-z))


def softmax(z):
    e = [mp.exp(x) for x in z]
    return [x / sum(e) for x in e]


def one_hot(y, z):
    return y if isinstance(y, list) else [int(k == y) for k in range(len(z))]


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def bce(z, y, smoothing=0, weight=1):
    y = y * (1 - mp.mpf(smoothing)) + mp.mpf(smoothing) / 2
    return -weight * y * mp.log(sigmoid(z)) - (1 - y) * mp.log(sigmoid(-z))


def binary_focal(z, y, gamma=2, alpha=None):
    balance = 1 if alpha is None else alpha * y + (1 - alpha) * (1 - y)
    return balance * bce(z, y) * (y * sigmoid(-z) + (1 - y) * sigmoid(z)) ** gamma


def ce(z, y, smoothing=0, z_loss=0):
    y = [(1 - mp.mpf(smoothing)) * x + mp.mpf(smoothing) / len(z) for x in one_hot(y, z)]
    return -dot(y, map(mp.log, softmax(z))) + z_loss * mp.log(sum(map(mp.exp, z))) ** 2


def focal(z, y, gamma=2):
    return ce(z, y) * (1 - dot(one_hot(y, z), softmax(z))) ** gamma


def brier(z, y):
    return sum((p - t) ** 2 for p, t in zip(softmax(z), one_hot(y, z), strict=True))


def multiclass_hinge(z, y):
    y = one_hot(y, z)
    return sum((1 - t) * max(0, s - dot(y, z) + 1) for s, t in zip(z, y, strict=True))


def kl(z, t):
    return sum(q * mp.log(q / p) for p, q in zip(softmax(z), softmax(t), strict=True))


def gaussian(m, s, y):
    return -mp.log(mp.npdf(y, m, mp.exp(s)))


def student(m, s, y, df):
    df = mp.mpf(df)
    constant = mp.loggamma(df / 2) - mp.loggamma((df + 1) / 2) + mp.log(df * mp.pi) / 2
    return constant + s + (df + 1) / 2 * mp.log(1 + ((y - m) / mp.exp(s)) ** 2 / df)


def gamma(m, k, y):
    c, rate = mp.exp(k), mp.exp(k - m)
    return -(c * mp.log(rate) + (c - 1) * mp.log(y) - rate * y - mp.loggamma(c))


def negative_binomial(m, k, y):
    mu, c = mp.exp(m), mp.exp(k)
    ways = mp.loggamma(y + c) - mp.loggamma(c) - mp.loggamma(y + 1)
    return -(ways + c * mp.log(c / (c + mu)) + y * mp.log(mu / (c + mu)))


def tweedie(m, y, power):
    mu, p = mp.exp(m), mp.mpf(power)
    if p == 1:
        return 2 * ((y * mp.log(y / mu) if y else 0) - y + mu)
    if p == 2:
        return 2 * (mp.log(mu / y) + y / mu - 1)
    return 2 * (max(y, 0) ** (2 - p) / ((1 - p) * (2 - p)) - y * mu ** (1 - p) / (1 - p) + mu ** (2 - p) / (2 - p))


def crps(m, s, y):
    u = (y - m) / mp.exp(s)
    return mp.exp(s) * (u * mp.erf(u / mp.sqrt(2)) + 2 * mp.npdf(u) - 1 / mp.sqrt(mp.pi))


def mixture_nll(w, m, s, y):
    return -mp.log(dot(softmax(w), [mp.npdf(y, a, mp.exp(b)) for a, b in zip(m, s, strict=True)]))


# The density, the probability below z, and that above.
DISTRIBUTIONS = {
    "gaussian": (mp.npdf, mp.ncdf, lambda z: mp.ncdf(-z)),
    "logistic": (lambda z: sigmoid(z) * sigmoid(-z), sigmoid, lambda z: sigmoid(-z)),
    "gumbel_min": (lambda z: mp.exp(z - mp.exp(z)), lambda z: -mp.expm1(-mp.exp(z)), lambda z: mp.exp(-mp.exp(z))),
}


def between(a, b, distribution):
    _, below, above = DISTRIBUTIONS[distribution]
    return -mp.log(above(a) - above(b) if a > 0 else below(b) - below(a))


def censored(m, s, lower, upper, distribution="gaussian"):
    a, b = (lower - m) / mp.exp(s), (upper - m) / mp.exp(s)
    return s - mp.log(DISTRIBUTIONS[distribution][0](a)) if lower == upper else between(a, b, distribution)


def ordinal(z, y):
    return between(*[-mp.inf, *z, mp.inf][y : y + 2], "logistic")


def poisson(z, y):
    return mp.exp(z) - y * z + mp.loggamma(y + 1)


def inflated(oracle):
    """A count that a derivative has nudged from 0 is still a zero."""
    return lambda z, *rest: -mp.log(sigmoid(z) * (abs(rest[-1]) < 1e-30) + sigmoid(-z) * mp.exp(-oracle(*rest)))


RESIDUALS = ((1e-4, 0), (-1e-12, 0), (1.000001, 1), (0.87, 0), (0.89, 0), (-30, 2), (1e15, 0))
LOGITS = ((17, 1), (-17, 0), (30, 0), (-80, 1), (25, 1), (1e-4, 1), (0, 1), (0, 0), (8, 0.999))
CLASSES = (([17, 0, 0, -3], 0), ([0, 25, 1, 2], 1), ([0, 60, 1, 2], 0), ([0, 500, 1, 2], 0), ([0, 0, 0, 0], 3))
LARGE_LOGITS = (([3e7, 3e7, 0, 0], 0), ([-1e4, -1e4 + 20, -1e4, -1e4], 1))
SOFT = (([17, 0, 0, -3], [1, 0, 0, 0]), ([20, 0, 0, 0], [0.5, 0.5, 0, 0]), ([0, 25, 0, 0], [1, 0, 0, 0]))
SCALES = ((1, 47.5, 0), (0, -55, 0), (1e-4, 0, 0), (1e6, 3, -1e6), (1e-10, -20, 0))
LOG = np.log
COUNTS = ((LOG(1e6), 1e6), (LOG(1e7) + 1e-2, 1e7), (LOG(1e7), 1e7), (-20, 0), (10, 0), (-200, 3), (0.3, 0.01), (2, 1e7))
DISPERSED = (
    (LOG(1e7) + 0.01, 2, 1e7),
    (LOG(1e7) + 0.01, 20, 1e7),
    (1, 20, 3),
    (1, 40, 0),
    (-15, 0, 0),
    (2, -10, 5),
    (100, 1, 7),
    (-100, 1, 7),
    (3, 2, 1e7),
)
INF = np.inf
ENDS = (
    (0, 0, 30, INF),
    (0, 0, -INF, -30),
    (0, 0, -INF, 3),
    (0, 0, -8, INF),
    (0, 0, -INF, INF),
    (0, 0, -7, 3),
    (0, 0, 20, 20.00001),
    (0, 0, -40, -39.9),
    (2, 0, 0, 1e-30),
    (1e-4, 0, 0, 0),
    (0, 0, 0, INF),
    (1, 47.5, -1e20, 1e20),
    (1e-10, -20, -INF, 0),
    (1e6, 0, 1e6 + 2, 1e6 + 2.0625),
)
CUTS = (
    ([17, 20, 30, 40], 0),
    ([-40, -30, -20, -17], 4),
    ([-80, -70, -60, 0], 1),
    ([0, 500, 600, 700], 2),
    ([-30, -20, 20, 30], 2),
    ([0, 1, 1.0000001, 2], 2),
    ([-1, 0, 1e-15, 1], 2),
    ([-INF, -INF, 1, INF], 2),
    ([-1, 0, INF, INF], 2),
)
ZEROS = ((20, 1, 0), (-30, -25, 0), (-30, 5, 0), (-30, 3.4, 0), (0, 100, 0), (0, 0, 0), (60, 0, 2), (-60, 1, 1e7))

TABLE = {
    "squared_error": Case(jo.squared_error, lambda p, y: (p - y) ** 2, real, RESIDUALS),
    "absolute_error": Case(jo.absolute_error, lambda p, y: abs(p - y), real, RESIDUALS),
    "huber": Case(
        partial(jo.huber, delta=1.5),
        lambda p, y: (p - y) ** 2 / 2 if abs(p - y) <= 1.5 else 1.5 * (abs(p - y) - 0.75),
        real,
        RESIDUALS,
    ),
    "log_cosh": Case(jo.log_cosh, lambda p, y: mp.log(mp.cosh(p - y)), real, RESIDUALS),
    "pinball": Case(
        partial(jo.pinball, quantile=0.75), lambda p, y: max(0.75 * (y - p), 0.25 * (p - y)), real, RESIDUALS
    ),
    "gaussian_nll": Case(jo.gaussian_nll, gaussian, located, SCALES),
    "binary_cross_entropy": Case(jo.binary_cross_entropy, bce, fractions, LOGITS, 2),
    "binary_cross_entropy-options": Case(
        partial(jo.binary_cross_entropy, label_smoothing=0.1, positive_weight=3),
        partial(bce, smoothing=0.1, weight=3),
        fractions,
        LOGITS,
        -1,
    ),
    "multilabel_cross_entropy": Case(
        jo.multilabel_cross_entropy,
        lambda z, y: sum(map(bce, z, y)),
        lambda rng, *shape: fractions(rng, *shape, K),
        (([17, -17, 30, 20], [1, 0, 1, 1]),),
        255,
    ),
    "binary_focal": Case(jo.binary_focal, binary_focal, fractions, LOGITS, 2),
    "binary_focal-options": Case(
        partial(jo.binary_focal, gamma=0.5, alpha=0.25),
        partial(binary_focal, gamma=0.5, alpha=0.25),
        fractions,
        LOGITS,
        2,
    ),
    "hinge": Case(jo.hinge, lambda s, y: max(0, 1 - (s if y == 1 else -s)), signs, ((0.9999, 1),), 2),
    "cross_entropy": Case(jo.cross_entropy, ce, indices, CLASSES + LARGE_LOGITS, K),
    "cross_entropy-soft": Case(jo.cross_entropy, ce, distributions, SOFT, 0.5),
    "cross_entropy-options": Case(
        partial(jo.cross_entropy, label_smoothing=0.1, z_loss=0.01),
        partial(ce, smoothing=0.1, z_loss=0.01),
        indices,
        CLASSES,
        -1,
    ),
    "cross_entropy-soft-smoothed": Case(
        partial(jo.cross_entropy, label_smoothing=0.1), partial(ce, smoothing=0.1), distributions, SOFT, 0
    ),
    "focal": Case(jo.focal, focal, indices, CLASSES + LARGE_LOGITS, -100),
    "focal-soft": Case(partial(jo.focal, gamma=1.5), partial(focal, gamma=1.5), distributions, SOFT, 1),
    "multiclass_hinge": Case(jo.multiclass_hinge, multiclass_hinge, indices, CLASSES, K),
    "multiclass_hinge-soft": Case(jo.multiclass_hinge, multiclass_hinge, distributions, SOFT, 1),
    "kl_divergence_from_logits": Case(
        jo.kl_divergence_from_logits,
        kl,
        lambda rng, *shape: real(rng, *shape, K),
        (([20, 0, 0, 0], [25, 0, 1, 0]), ([0, 0, 0, 0], [0, -120, 0, 0]), ([3e7, 3e7, 3e7, 3e7], [0.3, 0, 1, 2])),
    ),
    "joint_nll": Case(jo.joint_nll, lambda z, y: -z[y], indices, CLASSES, K),
    "joint_nll-soft": Case(jo.joint_nll, lambda z, y: -dot(z, y), distributions, SOFT, 1),
    "brier": Case(jo.brier, brier, indices, CLASSES + LARGE_LOGITS, K),
    "brier-soft": Case(jo.brier, brier, distributions, SOFT, 1),
    "laplace_nll": Case(jo.laplace_nll, lambda m, s, y: abs(m - y) / mp.exp(s) + s + mp.log(2), located, SCALES),
    "student_t_nll": Case(
        partial(jo.student_t_nll, df=2.5), partial(student, df=2.5), located, (*SCALES, (1e25, 0, 0))
    ),
    "student_t_nll-huge-df": Case(partial(jo.student_t_nll, df=1e12), partial(student, df=1e12), located, SCALES),
    "poisson_nll": Case(jo.poisson_nll, poisson, counts, COUNTS, -1, 1e-4),
    "gamma_nll": Case(
        jo.gamma_nll,
        gamma,
        with_concentration(amounts),
        ((0.001, 15, 1), (16, 1, 1e7), (0, -20, 2), (0, 1, 1e-20)),
        0,
        1e-4,
    ),
    "negative_binomial_nll": Case(
        jo.negative_binomial_nll, negative_binomial, with_concentration(counts), DISPERSED, -1, 1e-4
    ),
    **{
        f"tweedie_deviance-{power}": Case(
            partial(jo.tweedie_deviance, power=power),
            partial(tweedie, power=power),
            amounts,
            ((1e-4, 1), (LOG(1e7) + 1e-2, 1e7), (-8, 50), (9, 1e-3), *more),
            bad,
            1e-4,
        )
        for power, more, bad in [
            (1, [(0.5, 0)], -1),
            (1.5, [(0.5, 0)], -1),
            (1.0001, [(0.5, 0)], -1),
            (2, [], 0),
            (3, [], 0),
            (-1, [(0.5, -2), (0.5, 0)], np.inf),
        ]
    },
    "gaussian_mixture_nll": Case(
        jo.gaussian_mixture_nll,
        mixture_nll,
        mixture,
        (([0, -np.inf, 1, 0], [0, 9, 1, 2], [0, -9, 0, 0], 9), ([0, 0, 0, 0], [0, 1, 2, 3], [0, 0, 0, 0], 300)),
        rtol=1e-4,
    ),
    "gaussian_crps": Case(jo.gaussian_crps, crps, located, SCALES, rtol=1e-4),
    "censored_nll": Case(jo.censored_nll, censored, intervals, ENDS, INF),
    "ordinal_nll": Case(jo.ordinal_nll, ordinal, cumulative, CUTS, K + 1, legal=increasing),
    "zero_inflated": Case(
        jo.zero_inflated(jo.poisson_nll), inflated(poisson), with_extra_zeros(counts), ZEROS, -1, 1e-4
    ),
}

each_loss = pytest.mark.parametrize("case", TABLE.values(), ids=TABLE.keys())


def draw(case, *shape, seed=0):
    return case.draw(np.random.default_rng(seed), *shape)


def still(target):
    """The direction in which a target does not move."""
    return jax.tree.map(lambda x: np.zeros(x.shape), target)


def hard_inputs(case):
    like, structure = jax.tree.flatten(draw(case, 1))
    return structure.unflatten([np.array(x, a.dtype) for x, a in zip(zip(*case.edges, strict=True), like, strict=True)])


def _exact(x):
    if np.ndim(x):
        return [_exact(v) for v in x]
    return int(x) if np.asarray(x).dtype.kind == "i" else mp.mpf(float(x))


def _nudged(x, direction, h):
    if isinstance(x, list):
        return [_nudged(a, b, h) for a, b in zip(x, direction, strict=True)]
    return x + h * direction if direction else x


def oracle_along(case, prediction, target, direction=None, order=0):
    """For each row, the oracle's derivative of this order along `direction`, a tree like (prediction, target)."""
    leaves = jax.tree.leaves((prediction, target))
    steps = [np.zeros(np.shape(x)) for x in leaves] if direction is None else jax.tree.leaves(direction)
    h, weights = mp.mpf(10) ** -40, [{0: 1}, {1: 0.5, -1: -0.5}, {1: 1, 0: -2, -1: 1}][order]

    def at(i, t):
        return case.oracle(*(_nudged(_exact(x[i]), _exact(d[i]), t) for x, d in zip(leaves, steps, strict=True)))

    rows = range(len(leaves[-1]))
    return np.array([float(sum(c * at(i, k * h) for k, c in weights.items()) / h**order) for i in rows])


def oracle_gradient(case, prediction, target, in_target=False):
    """The gradient of the sum in the prediction, or in the target, whose parts then move together."""
    leaves, (predicted, structure) = jax.tree.leaves((prediction, target)), jax.tree.flatten(prediction)
    gradients = []
    for moving in [range(len(predicted), len(leaves))] if in_target else [[k] for k in range(len(predicted))]:
        gradients.append(np.zeros(leaves[moving[0]].shape))
        for index in np.ndindex(gradients[-1].shape[1:]):
            direction = still(leaves)
            for k in moving:
                direction[k][:, *index] = 1
            gradients[-1][:, *index] = oracle_along(case, prediction, target, direction, 1)
    return gradients[0] if in_target else structure.unflatten(gradients)
