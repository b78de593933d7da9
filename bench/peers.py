"""Each loss beside optax or `jax.scipy.stats`, the formula as an expert would write it, and PyTorch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import stats

import jaxobj as jo


class Entry(NamedTuple):
    ours: Callable
    peer: Callable
    data: Callable[[np.random.Generator, tuple[int, ...]], tuple[Any, Any]]
    torch: Callable | None = None  # (torch, prediction, target) -> mean
    has_classes: bool = False


def _normal(rng, shape, scale=2.0):
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def _real(rng, shape):
    return _normal(rng, shape), _normal(rng, shape)


def _binary(rng, shape):
    return _normal(rng, shape), (rng.random(shape) < 0.5).astype(np.float32)


def _labels(rng, shape):
    return _normal(rng, shape), rng.integers(shape[-1], size=shape[:-1], dtype=np.int32)


def _log_joint(rng, shape):
    logits, labels = _labels(rng, shape)
    return -np.abs(logits), labels


def _soft(rng, shape):
    return _normal(rng, shape), np.asarray(jax.nn.softmax(_normal(rng, shape)))


def _two_part(rng, shape):
    return (_normal(rng, shape), _normal(rng, shape, 0.3)), _normal(rng, shape)


def _counts(rng, shape):
    return _normal(rng, shape, 1), rng.poisson(3, shape).astype(np.float32)


def _dispersed(rng, shape):
    return (_normal(rng, shape, 1), _normal(rng, shape, 0.3)), _counts(rng, shape)[1]


def _amounts(rng, shape):
    return _dispersed(rng, shape)[0], np.exp(_normal(rng, shape, 1))


def _mixture(rng, shape):
    return (_normal(rng, shape), *_two_part(rng, shape)[0]), _normal(rng, shape[:-1])


def _right_censored(rng, shape):
    """Half of the values are exact, and the rest are lower bounds."""
    prediction, y = _two_part(rng, shape)
    return (prediction[0] / 2, prediction[1] / 2), (y / 4, np.where(rng.random(shape) < 0.5, y / 4, np.inf))


def _any_interval(rng, shape):
    """Exact values, lower bounds, upper bounds and intervals, a quarter of each."""
    prediction, (y, _) = _right_censored(rng, shape)
    below, above = np.float32([[0, 0, np.inf, 0.25], [0, np.inf, 0, 0.25]])[:, rng.integers(4, size=shape)]
    return prediction, (y - below, y + above)


def _cumulative(rng, shape):
    logits = np.linspace(-3, 3, shape[-1], dtype=np.float32) - _normal(rng, (*shape[:-1], 1), 1)
    return logits, rng.integers(shape[-1] + 1, size=shape[:-1], dtype=np.int32)


def _extra_zeros(rng, shape):
    log_rate, y = _counts(rng, shape)
    return (_normal(rng, shape), log_rate), y * (rng.random(shape) < 0.6)


def _smoothed(z, y):
    return optax.losses.softmax_cross_entropy(z, optax.losses.smooth_labels(jax.nn.one_hot(y, z.shape[-1]), 0.1))


def _kl(z, t):
    return optax.losses.kl_divergence_with_log_targets(jax.nn.log_softmax(z), jax.nn.log_softmax(t))


def _focal(z, y):
    loss = optax.losses.softmax_cross_entropy_with_integer_labels(z, y)
    return loss * jnp.square(jnp.expm1(-loss))


def _at(z, y):
    return jnp.take_along_axis(z, y[..., None], -1)


def _negative_binomial(p, y):
    return -stats.nbinom.logpmf(y, jnp.exp(p[1]), jax.nn.sigmoid(p[1] - p[0]))


def _tweedie(eta, y):
    return 4 * (y * jnp.exp(-eta / 2) + jnp.exp(eta / 2) - 2 * jnp.sqrt(y))


def _any_tweedie(eta, y, p=1.3):
    a, b = 2 - p, 1 - p
    return 2 * (y**a / (a * b) - y * jnp.exp(b * eta) / b + jnp.exp(a * eta) / a)


def _mixture_nll(p, y):
    return -jax.nn.logsumexp(jax.nn.log_softmax(p[0]) + stats.norm.logpdf(y[..., None], p[1], jnp.exp(p[2])), -1)


def _crps(p, y):
    scale = jnp.exp(p[1])
    u = (y - p[0]) / scale
    return scale * (u * jax.lax.erf(u / math.sqrt(2)) + 2 * stats.norm.pdf(u) - 1 / math.sqrt(math.pi))


def _ends(p, y):
    """The ends in units of σ, which of them are closed, and where they are equal. No inf reaches a derivative."""
    closed = [jnp.isfinite(end) for end in y]
    ends = [(jnp.where(c, end, 0) - p[0]) * jnp.exp(-p[1]) for c, end in zip(closed, y, strict=True)]
    return *ends, *closed, y[0] == y[1]


def _censored_gaussian(p, y):
    """From the nearer tail, which is right out to about 12σ in float32."""
    a, b, has_a, has_b, exact = _ends(p, y)
    sign = jnp.where(has_a & (~has_b | (a + b > 0)), 1.0, -1.0)
    tail_a, tail_b = (jnp.where(c, jax.lax.erfc(sign * z * math.sqrt(0.5)), 0) for c, z in [(has_a, a), (has_b, b)])
    mass = jnp.where(exact, 1, sign * (tail_a - tail_b) / 2)
    return jnp.where(exact, a * a / 2 + p[1] + math.log(2 * math.pi) / 2, -jnp.log(mass))


def _logistic_between(a, b, has_a, has_b, is_bounded):
    ends = jnp.where(has_a, jax.nn.softplus(a), 0) + jnp.where(has_b, jax.nn.softplus(-b), 0)
    return ends - jnp.log(-jnp.expm1(jnp.where(is_bounded, a - b, -50)))


def _censored_logistic(p, y):
    a, b, has_a, has_b, exact = _ends(p, y)
    return _logistic_between(a, b, has_a, has_b, has_a & has_b & ~exact) + jnp.where(exact, p[1], 0)


def _censored_gumbel(p, y):
    a, b, has_a, has_b, exact = _ends(p, y)
    hazard = jnp.where(has_a, jnp.exp(a), 0)
    return hazard + jnp.where(
        exact, p[1] - a, -jnp.log(-jnp.expm1(jnp.where(has_b & ~exact, hazard - jnp.exp(b), -50)))
    )


def _weibull(p, y):
    """For data that are known to be exact or lower bounds."""
    z = (y[0] - p[0]) * jnp.exp(-p[1])
    return jnp.exp(z) + jnp.where(y[0] == y[1], p[1] - z, 0)


def _ordinal(z, y):
    ends = jnp.take_along_axis(z, jnp.clip(y[..., None] - np.int32([[1, 0]]), 0, z.shape[-1] - 1), -1)
    has_a, has_b = y > 0, y < z.shape[-1]
    return _logistic_between(ends[..., 0], ends[..., 1], has_a, has_b, has_a & has_b)


def _inflated_poisson(p, y):
    log_p = y * p[1] - jnp.exp(p[1]) - jax.lax.lgamma(y + 1)
    return jax.nn.softplus(p[0]) - jnp.where(y == 0, jnp.logaddexp(p[0], log_p), log_p)


def _torch_focal(t, z, y):
    p = t.sigmoid(z)
    log_loss = t.nn.functional.binary_cross_entropy_with_logits(z, y, reduction="none")
    return (log_loss * (p + y - 2 * p * y).square()).mean()


def _torch_kl(t, z, y):
    return t.nn.functional.kl_div(z.log_softmax(-1), y.log_softmax(-1), reduction="batchmean", log_target=True)


def _torch_log_cosh(t, z, y):
    r = z - y
    return (r + t.nn.functional.softplus(-2 * r)).mean() - math.log(2)


def _torch(name, **options):
    return lambda t, z, y: getattr(t.nn.functional, name)(z, y, **options)


CORE = {
    "squared_error": Entry(jo.squared_error, optax.losses.squared_error, _real, _torch("mse_loss")),
    "huber": Entry(jo.huber, optax.losses.huber_loss, _real, _torch("huber_loss")),
    "log_cosh": Entry(jo.log_cosh, optax.losses.log_cosh, _real, _torch_log_cosh),
    "binary_cross_entropy": Entry(
        jo.binary_cross_entropy,
        optax.losses.sigmoid_binary_cross_entropy,
        _binary,
        _torch("binary_cross_entropy_with_logits"),
    ),
    "binary_focal": Entry(jo.binary_focal, optax.losses.sigmoid_focal_loss, _binary, _torch_focal),
    "gaussian_nll": Entry(
        jo.gaussian_nll,
        lambda p, y: -stats.norm.logpdf(y, p[0], jnp.exp(p[1])),
        _two_part,
        lambda t, p, y: t.nn.functional.gaussian_nll_loss(p[0], y, (2 * p[1]).exp(), full=True),
    ),
    "cross_entropy": Entry(
        jo.cross_entropy, optax.losses.softmax_cross_entropy_with_integer_labels, _labels, _torch("cross_entropy"), True
    ),
    "cross_entropy smoothed": Entry(
        partial(jo.cross_entropy, label_smoothing=0.1),
        _smoothed,
        _labels,
        _torch("cross_entropy", label_smoothing=0.1),
        True,
    ),
    "kl_divergence_from_logits": Entry(jo.kl_divergence_from_logits, _kl, _real, _torch_kl, True),
}

LIKELIHOODS = {
    "laplace_nll": Entry(jo.laplace_nll, lambda p, y: -stats.laplace.logpdf(y, p[0], jnp.exp(p[1])), _two_part),
    "student_t_nll": Entry(
        partial(jo.student_t_nll, df=4.0), lambda p, y: -stats.t.logpdf(y, 4.0, p[0], jnp.exp(p[1])), _two_part
    ),
    "poisson_nll": Entry(jo.poisson_nll, lambda z, y: -stats.poisson.logpmf(y, jnp.exp(z)), _counts),
    "gamma_nll": Entry(
        jo.gamma_nll, lambda p, y: -stats.gamma.logpdf(y, jnp.exp(p[1]), scale=jnp.exp(p[0] - p[1])), _amounts
    ),
    "negative_binomial_nll": Entry(jo.negative_binomial_nll, _negative_binomial, _dispersed),
    "tweedie_deviance 1.5": Entry(partial(jo.tweedie_deviance, power=1.5), _tweedie, _counts),
    "tweedie_deviance 1.3": Entry(partial(jo.tweedie_deviance, power=1.3), _any_tweedie, _counts),
    "gaussian_mixture_nll": Entry(jo.gaussian_mixture_nll, _mixture_nll, _mixture, None, True),
    "gaussian_crps": Entry(jo.gaussian_crps, _crps, _two_part),
    **{
        f"censored_nll {name}": Entry(partial(jo.censored_nll, distribution=name.split()[0]), peer, data)
        for name, peer, data in [
            ("gaussian", _censored_gaussian, _any_interval),
            ("logistic", _censored_logistic, _any_interval),
            ("gumbel_min", _censored_gumbel, _any_interval),
            ("gumbel_min right only", _weibull, _right_censored),
        ]
    },
    "ordinal_nll": Entry(jo.ordinal_nll, _ordinal, _cumulative, None, True),
    "zero_inflated poisson_nll": Entry(jo.zero_inflated(jo.poisson_nll), _inflated_poisson, _extra_zeros),
    "brier": Entry(
        jo.brier,
        lambda z, y: jnp.square(jax.nn.softmax(z) - jax.nn.one_hot(y, z.shape[-1])).sum(-1),
        _labels,
        None,
        True,
    ),
}

OTHERS = {
    "absolute_error": Entry(jo.absolute_error, lambda z, y: jnp.abs(z - y), _real, _torch("l1_loss")),
    "pinball": Entry(partial(jo.pinball, quantile=0.9), lambda z, y: jnp.maximum(0.9 * (y - z), 0.1 * (z - y)), _real),
    "hinge": Entry(jo.hinge, lambda z, y: optax.losses.hinge_loss(z, 2 * y - 1), _binary),
    "multilabel_cross_entropy": Entry(
        jo.multilabel_cross_entropy,
        lambda z, y: optax.losses.sigmoid_binary_cross_entropy(z, y).sum(-1),
        _binary,
        None,
        True,
    ),
    "cross_entropy soft": Entry(
        jo.cross_entropy, optax.losses.softmax_cross_entropy, _soft, _torch("cross_entropy"), True
    ),
    "focal": Entry(jo.focal, _focal, _labels, None, True),
    "multiclass_hinge": Entry(
        jo.multiclass_hinge, lambda z, y: jax.nn.relu(z - _at(z, y) + 1).sum(-1) - 1, _labels, None, True
    ),
    "joint_nll": Entry(jo.joint_nll, lambda z, y: -_at(z, y)[..., 0], _log_joint, None, True),
}

ALL = CORE | LIKELIHOODS | OTHERS


def _log_softmax_at(z, y):
    return jax.nn.logsumexp(z, -1) - _at(z, y)[..., 0]


def _plain_huber(z, y):
    clipped = jnp.clip(z - y, -1, 1)
    return clipped * (z - y - clipped / 2)


def _plain_log_cosh(z, y):
    size = jnp.abs(z - y)
    return size + jnp.log1p(jnp.exp(-2 * size)) - math.log(2)


def _plain_binary(z, y):
    return jax.nn.softplus(z) - y * z


def _plain_binary_focal(z, y):
    return _plain_binary(z, y) * jnp.square(jax.nn.sigmoid(z) - y)


def _plain_kl(z, t):
    log_q = jax.nn.log_softmax(t)
    return (jnp.exp(log_q) * (log_q - z)).sum(-1) + jax.nn.logsumexp(z, -1)


def _standard(p, y):
    return (y - p[0]) * jnp.exp(-p[1])


def _plain_gamma(p, y):
    shape, log_y = jnp.exp(p[1]), jnp.log(y)
    return jax.lax.lgamma(shape) + log_y + shape * (y * jnp.exp(-p[0]) - log_y + p[0] - p[1])


def _plain_negative_binomial(p, y):
    r, lgamma = jnp.exp(p[1]), jax.lax.lgamma
    return lgamma(r) + lgamma(y + 1) - lgamma(y + r) + (y + r) * jax.nn.softplus(p[0] - p[1]) - y * (p[0] - p[1])


# Where an entry's peer is a library's function, the formula written out, which is often faster.
FORMULAS = {
    "huber": _plain_huber,
    "log_cosh": _plain_log_cosh,
    "binary_cross_entropy": _plain_binary,
    "binary_focal": _plain_binary_focal,
    "gaussian_nll": lambda p, y: _standard(p, y) ** 2 / 2 + p[1] + math.log(2 * math.pi) / 2,
    "cross_entropy": _log_softmax_at,
    "cross_entropy smoothed": lambda z, y: jax.nn.logsumexp(z, -1) - 0.9 * _at(z, y)[..., 0] - 0.1 * z.mean(-1),
    "kl_divergence_from_logits": _plain_kl,
    "laplace_nll": lambda p, y: jnp.abs(_standard(p, y)) + p[1] + math.log(2),
    "student_t_nll": lambda p, y: 2.5 * jnp.log1p(_standard(p, y) ** 2 / 4) + p[1] + math.log(8 / 3),
    "poisson_nll": lambda z, y: jnp.exp(z) - y * z + jax.lax.lgamma(y + 1),
    "gamma_nll": _plain_gamma,
    "negative_binomial_nll": _plain_negative_binomial,
    "multilabel_cross_entropy": lambda z, y: _plain_binary(z, y).sum(-1),
    "cross_entropy soft": lambda z, y: jax.nn.logsumexp(z, -1) - (y * z).sum(-1),
}


def rivals(name: str) -> dict[str, Callable]:
    return {"jax": ALL[name].peer} | ({"formula": FORMULAS[name]} if name in FORMULAS else {})
