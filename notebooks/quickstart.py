"""Two models on scikit-learn's bundled data, trained with optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import train_test_split

import jaxobj as jo


def train(objective, params, batch, steps=1000):
    optimizer = jo.proximal(optax.adam(optax.cosine_decay_schedule(0.02, steps)), objective)

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(objective)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state, batch)
    return params


def dense(layer, x):
    return jnp.dot(x, layer["w"]) + layer["b"][None]


# An elastic-net regression that predicts its own variance.
diabetes = load_diabetes()
x, x_test, y, y_test = train_test_split(diabetes.data, diabetes.target, random_state=0)
x, x_test = (x - x.mean(0)) / x.std(0), (x_test - x.mean(0)) / x.std(0)
y, y_test = (y - y.mean()) / y.std(), (y_test - y.mean()) / y.std()


def regression(params, x):
    out = dense(params, x)
    return out[:, 0], out[:, 1]  # mean, log σ


objective = jo.objective(regression, jo.gaussian_nll, penalty=jo.elastic_net(l1=0.05, l2=0.01))
start = {"w": jnp.zeros((10, 2)), "b": jnp.zeros(2)}  # Predicts the training mean and variance.
params = train(objective, start, (x, y))

print("Diabetes, held out")
for name, p in ("constant Gaussian", start), ("elastic net", params):
    nll = jo.evaluate(objective, p, (x_test, y_test))
    coverage = jo.gaussian_coverage(regression(p, x_test), y_test, level=0.9)
    print(f"  {name:18} NLL {nll.mean:.3f} ± {nll.standard_error:.3f}, 90% intervals cover {coverage:.0%}")
print("  dropped from the mean:", *np.array(diabetes.feature_names)[params["w"][:, 0] == 0])

# A classifier.
x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x / 16, y, random_state=0)


def classifier(params, x):
    return dense(params[1], jax.nn.relu(dense(params[0], x)))


objective = jo.objective(classifier, jo.cross_entropy, penalty=jo.l1(1e-4) + jo.l2(1e-4))
params = [
    {"w": jax.random.normal(jax.random.key(i), (64, width)) / 8, "b": jnp.zeros(width)}
    for i, width in enumerate([64, 10])
]
params = train(objective, params, (x, y))

print("Digits, held out")
print(f"  {'commonest class':18} accuracy {(y_test == np.bincount(y).argmax()).mean():.1%}")
print(f"  {'network':18} accuracy {(classifier(params, x_test).argmax(-1) == y_test).mean():.1%}")
print(f"  exactly zero: {(params[0]['w'] == 0).mean():.0%} of the first layer's weights")
