"""The uncertainty measures, against their textbook formulas."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxobj as jo
from bench.timing import OURS, Row, jitted, race


def _entropy(z):
    log_p = jax.nn.log_softmax(z)
    return -(jnp.exp(log_p) * log_p).sum(-1)


def _binary_entropy(z):
    return (jax.nn.softplus(z) - z * jax.nn.sigmoid(z)).sum(-1)


def _split(total, aleatoric):
    return total, aleatoric, total - aleatoric


def _classification(z):
    return _split(jax.scipy.special.entr(jax.nn.softmax(z).mean(0)).sum(-1), _entropy(z).mean(0))


def _multilabel(z):
    p = jax.nn.sigmoid(z).mean(0)
    return _split((jax.scipy.special.entr(p) + jax.scipy.special.entr(1 - p)).sum(-1), _binary_entropy(z).mean(0))


def _regression(means, log_scales):
    aleatoric = jnp.exp(2 * log_scales).mean(0)
    return _split(aleatoric + means.var(0), aleatoric)


def _calibration(z, y):
    confidence = jax.nn.softmax(z).max(-1)
    gaps = jnp.bincount((confidence * 15).astype(int), (z.argmax(-1) == y) - confidence, length=16)
    return jnp.abs(gaps).sum() / len(y)


def uncertainty(full: bool) -> Iterator[Row]:
    for shape in [(5, 3000, 100)] + [(5, 32, 7), (8, 60_000, 4)] * full:
        rng = np.random.default_rng(0)
        z, other = jax.device_put(rng.standard_normal((2, *shape), np.float32))
        rows, labels = (z.reshape(-1, shape[-1]), jnp.asarray(rng.integers(shape[-1], size=shape[0] * shape[1])))
        for name, ours, peer, args in [
            ("entropy", jo.entropy, _entropy, [z]),
            ("entropy with gradient", *(jax.grad(lambda z, f=f: f(z).sum()) for f in (jo.entropy, _entropy)), [z]),
            ("multilabel_entropy", jo.multilabel_entropy, _binary_entropy, [z]),
            ("gaussian_entropy", jo.gaussian_entropy, lambda s: s + 1.4189385, [z]),
            ("classification_uncertainty", jo.classification_uncertainty, _classification, [z]),
            ("multilabel_uncertainty", jo.multilabel_uncertainty, _multilabel, [z]),
            ("regression_uncertainty", jo.regression_uncertainty, _regression, [z, other]),
            ("calibration_error", jo.calibration_error, _calibration, [rows, labels]),
            (
                "gaussian_coverage",
                lambda m, s, y: jo.gaussian_coverage((m, s), y),
                lambda m, s, y: (jnp.abs(m - y) <= 1.959964 * jnp.exp(s)).mean(),
                [z, other, -z],
            ),
        ]:
            yield race(
                "uncertainty",
                f"{name} {shape}",
                {OURS: jitted(ours, *args), "jax": jitted(peer, *args)},
                tolerance=1e-2,
            )
