"""Around or inside `proximal`, each of optax's wrappers reaches the minimiser or is refused."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxobj as jo
from tests.compare import assert_close, linear
from tests.training.test_proximal import descend

# The columns are orthonormal and centred, so the Lasso is a soft threshold.
X = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
BATCH, START = (X, X @ [2, 0.3] + 0.2), {"w": jnp.ones(2), "b": jnp.ones(())}
LASSO, SGD = jo.objective(linear, jo.squared_error, penalty=jo.l1(1.0)), optax.sgd(0.1)
SPARSE = jo.proximal(SGD, LASSO)
LABELS = {"w": "sparse", "b": "rest"}

HARMLESS = {
    "inject_hyperparams": optax.inject_hyperparams(lambda rate: jo.proximal(optax.sgd(rate), LASSO))(0.1),
    "partition": optax.partition({"sparse": SPARSE, "rest": SGD}, LABELS),
    "partition, with proximal in each part": optax.partition({"sparse": SPARSE, "rest": SPARSE}, LABELS),
    "masked": optax.masked(SPARSE, {"w": True, "b": True}),
    "selective_transform": optax.selective_transform(SPARSE, freeze_mask={"w": False, "b": False}),
    "apply_if_finite": optax.apply_if_finite(SPARSE, 1),
    "MultiSteps": optax.MultiSteps(SPARSE, 2),
    "conditionally_mask": optax.conditionally_mask(SPARSE, lambda step: step % 2 == 0),
    "with_extra_args_support": optax.with_extra_args_support(SPARSE),
}
HARMFUL = {
    "chain": optax.chain(optax.clip(0.1), SPARSE),
    "named_chain": optax.named_chain(("a", SPARSE), ("b", optax.ema(0.9))),
    "flatten": optax.flatten(SPARSE),
    "lookahead": optax.lookahead(SPARSE, 2, 0.5),
    "conditionally_transform": optax.conditionally_transform(SPARSE, lambda step: step % 2 == 0),
    "schedule_free": contrib.schedule_free(SPARSE, 0.1),
    "mechanize": contrib.mechanize(SPARSE),
    "sam": contrib.sam(SPARSE, SGD),
    "split_real_and_imaginary": contrib.split_real_and_imaginary(SPARSE),
    "a sum of steps": optax.MultiSteps(SPARSE, 2, use_grad_mean=False),
    "a chain further out": optax.chain(optax.clip(0.1), jo.accumulate(optax.apply_if_finite(SPARSE, 1), LASSO, 1)),
    "a chain further in": jo.accumulate(optax.apply_if_finite(optax.chain(SPARSE), 1), LASSO, 1),
}


def test_every_wrapper_in_optax_is_listed():
    others = {
        "multi_transform",
        "inject_stateful_hyperparams",
        "lbfgs",
        "monitor",
        "sophia",
        "galore",
        "scale_by_galore",
    }
    functions = [(name, f) for module in (optax, contrib) for name, f in vars(module).items() if inspect.isfunction(f)]
    wrappers = {
        name
        for name, f in functions
        if any("GradientTransformation" in str(p.annotation) for p in inspect.signature(f).parameters.values())
    }
    assert {"chain", "sam"} <= wrappers <= {*HARMLESS, *HARMFUL, *others}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_wrappers_reach_the_minimiser(name):
    optimizer = HARMLESS[name]
    for params in (
        descend(LASSO, optimizer, START, BATCH, 200)[0],
        jo.fit(LASSO, START, BATCH, optimizer, epochs=200)[0],
    ):
        assert_close(params, {"w": np.array([1.5, 0]), "b": 0.2})
        assert params["w"][1] == 0


@pytest.mark.filterwarnings("ignore:Lookahead")
@pytest.mark.parametrize("name", HARMFUL)
def test_the_others_are_refused_in_any_loop(name):
    for call in HARMFUL[name].init, jax.jit(HARMFUL[name].init), lambda p: jo.fit(LASSO, p, BATCH, HARMFUL[name]):
        with pytest.raises(ValueError, match="jo.proximal is inside"):
            call(START)


def test_fit_sees_a_chain_that_is_written_by_hand():
    by_hand = optax.GradientTransformation(lambda params: (SPARSE.init(params), ()), None)
    with pytest.raises(ValueError, match="inside a chain"):
        jo.fit(LASSO, START, BATCH, by_hand)


def test_a_part_of_a_partition_never_mistakes_a_bias_for_a_weight():
    objective = jo.objective(lambda p, x: x @ p[0] + p[1], jo.squared_error, penalty=jo.l1(1.0))
    optimizer = optax.partition({"sparse": jo.proximal(SGD, objective), "rest": SGD}, ("rest", "sparse"))
    with pytest.raises(ValueError, match="cannot tell"):
        optimizer.init((jnp.ones(2), jnp.ones(1)))


@pytest.mark.parametrize(
    "inner",
    [contrib.mechanize(SGD), contrib.sam(SGD, SGD), contrib.schedule_free_sgd(0.1), contrib.dpsgd(0.1, 1, 0, 0)],
)
def test_what_cannot_go_inside(inner):
    with pytest.raises(ValueError, match="own copy|for each example"):
        jo.proximal(inner, LASSO).init(START)


def test_gradients_for_each_example_are_refused():
    with pytest.raises(ValueError, match="dpsgd"):
        jo.fit(LASSO, START, BATCH, contrib.dpsgd(0.1, 1, 0, 0))
    grads = jax.vmap(jax.grad(LASSO), (None, 0))(START, BATCH)
    for optimizer in SPARSE, jo.accumulate(SGD, LASSO, 2):
        with pytest.raises(ValueError, match="for each example"):
            optimizer.update(grads, optimizer.init(START), START, weight=1)
