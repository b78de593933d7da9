"""One convolutional net with BatchNorm and dropout in each framework. Run as a script, it trains with checkpoints."""

import os
import signal
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxobj as jo

X, Y = load_digits(return_X_y=True)
X = (X / 16).reshape(-1, 8, 8, 1).astype(np.float32)
TRAIN, VALID = (X[::2], Y[::2]), (X[1::2], Y[1::2])
KEY, ADAM = jax.random.key(0), optax.adam(1e-2)


class Job(NamedTuple):
    objective: jo.Objective
    params: Any
    options: dict
    for_validation: Any  # a function from a Fit to the params and keywords for evaluate

    def fit(self, resume=None, **options):
        params = self.params if resume is None else resume.params
        return jo.fit(self.objective, params, TRAIN, ADAM, batch_size=100, resume=resume, **self.options | options)

    def accuracy(self, fit):
        params, keywords = self.for_validation(fit)
        found = jo.evaluate(self.objective, params, VALID, metrics={"accuracy": jo.accuracy}, **keywords)
        return found.metrics["accuracy"].mean


def linen():
    import flax.linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.relu(nn.BatchNorm(not train, momentum=0.8)(nn.Conv(8, (3, 3), padding="VALID")(x)))
            return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1)))

    def model(params, x, state, key=None):
        rngs = None if key is None else {"dropout": key}
        return Net().apply({"params": params, **state}, x, key is not None, rngs=rngs, mutable=["batch_stats"])

    state = Net().init(KEY, X[:1], False)
    objective = jo.objective(model, jo.cross_entropy, penalty=jo.l2(1e-4), has_aux=True)
    options = {"model_state": state, "model_kwargs": {"key": KEY}}
    return Job(objective, state.pop("params"), options, lambda fit: (fit.params, {"state": fit.model_state}))


def nnx():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(1, 8, (3, 3), padding="VALID", rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(8, momentum=0.8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
            self.out = nnx.Linear(288, 10, rngs=rngs)

        def __call__(self, x):
            return self.out(self.dropout(nnx.relu(self.norm(self.conv(x))).reshape(len(x), -1)))

    def for_validation(fit):
        net = nnx.clone(fit.params)
        net.eval()
        return net, {}

    objective = jo.objective(lambda net, x: net(x), jo.cross_entropy, penalty=jo.l2(1e-4))
    return Job(objective, Net(nnx.Rngs(0)), {}, for_validation)


def equinox():
    import equinox as eqx

    class Net(eqx.Module):
        conv: eqx.nn.Conv2d
        norm: eqx.nn.BatchNorm
        dropout: eqx.nn.Dropout
        out: eqx.nn.Linear

        def __init__(self):
            self.conv, self.out = eqx.nn.Conv2d(1, 8, 3, key=KEY), eqx.nn.Linear(288, 10, key=KEY)
            self.norm, self.dropout = eqx.nn.BatchNorm(8, "rows", momentum=0.8, mode="batch"), eqx.nn.Dropout(0.2)

        def __call__(self, x, state, key):
            x, state = self.norm(self.conv(x.T), state)
            return self.out(self.dropout(jax.nn.relu(x).ravel(), key=key)), state

    def model(net, x, state, key=KEY):
        return jax.vmap(net, (0, None, 0), (0, None), axis_name="rows")(x, state, jax.random.split(key, len(x)))

    net, state = eqx.nn.make_with_state(Net)()
    objective = jo.objective(model, jo.cross_entropy, penalty=jo.l2(1e-4), has_aux=True)
    options = {"model_state": state, "model_kwargs": {"key": KEY}}
    return Job(objective, net, options, lambda fit: (eqx.nn.inference_mode(fit.params), {"state": fit.model_state}))


def save(path, fit):
    import equinox as eqx
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, eqx.filter(fit, eqx.is_array_like))


if __name__ == "__main__":

    def save_and_die(fit):
        save(Path(sys.argv[2]) / str(fit.epochs), fit)
        if fit.epochs == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    globals()[sys.argv[1]]().fit(epochs=5, on_epoch=save_and_die)
