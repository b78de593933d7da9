"""The docs' code runs, their tables hold, and they leave nothing out."""

import ast
import re
import runpy
from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from sklearn import linear_model, svm

import jaxobj as jo
from bench import peers
from tests.compare import assert_close, linear, zeros_for
from tests.table import TABLE, exported

matplotlib.use("agg")
ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SPARSITY = PAGES["sparsity.md"].read_text()


@pytest.mark.parametrize("name", PAGES)
def test_code_runs_and_links_lead_somewhere(name):
    text, scope = PAGES[name].read_text(), {"__name__": "page"}
    with jax.numpy_rank_promotion("allow"):
        for block in re.findall(r"```python\n(.*?)```", text, re.S):
            exec(block, scope)
    plt.close("all")
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (PAGES[name].parent / target).exists(), target


def test_nothing_is_left_out():
    losses = {case.function for case in TABLE.values()}
    for page, names in (
        ("overview.md", jo.__all__),
        *[(p, [f.__name__ for f in losses]) for p in ("losses.md", "which-loss.md")],
    ):
        assert set(names) <= set(re.findall(r"`(\w+)", PAGES[page].read_text()))
    assert losses == {exported(entry.ours) for entry in peers.ALL.values()}


def test_imports_follow_the_order_in_the_architecture_page():
    order = re.findall(r"^\| `(\w+)(?:/|\.py)`", PAGES["architecture.md"].read_text(), re.M)
    for path in set(ROOT.glob("jaxobj/**/*.py")) - {ROOT / "jaxobj/__init__.py"}:
        own = order.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxobj"):
                assert order.index(node.module.split(".")[1]) <= own, path


@pytest.mark.parametrize(
    "name", ["Ridge", "Lasso", "ElasticNet", "MultiTaskLasso", "PoissonRegressor", "LogisticRegression", "SVC"]
)
def test_strengths_from_scikit_learn(name, x64, quick_compiles):
    ((estimator, loss, penalty),) = re.findall(rf"^\| `({name}\(.*)` \| `(.*)` \| `(.*)` \|$", SPARSITY, re.M)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 4))
    y = x[:, :2] + rng.normal(size=(80, 2))
    y = y if "Multi" in estimator else {"squared_error": y[:, 0], "poisson_nll": np.abs(y[:, 0])}.get(loss, y[:, 0] > 0)
    scope = vars(linear_model) | vars(jo) | dict(SVC=svm.SVC, alpha=0.2, r=0.3, C=0.1, n=80, k=2)
    reference = eval(estimator, scope).set_params(tol=1e-10, max_iter=10**6).fit(x, y)
    objective = jo.objective(linear, scope[loss], penalty=eval(penalty, scope))
    found = jo.minimize(objective, zeros_for(x, *y.shape[1:]), (x, y)).params["w"]
    assert_close(found, reference.coef_.T.squeeze(), 1e-4)


def test_strengths_from_glmnet(x64, quick_compiles):
    """Against its documented objective, which is scikit-learn's for the Gaussian family."""
    ((loss, penalty),) = re.findall(r'^\| `family="gaussian"` \| `(.*)` \| `(.*)` \|$', SPARSITY, re.M)
    x = np.random.default_rng(0).normal(size=(80, 4))
    y, scope = x[:, 0] + x[:, 1] ** 3, vars(jo) | dict(λ=0.2, α=0.3)
    found = jo.minimize(jo.objective(linear, scope[loss], penalty=eval(penalty, scope)), zeros_for(x), (x, y))
    assert_close(found.params["w"], linear_model.ElasticNet(0.2, l1_ratio=0.3, tol=1e-12).fit(x, y).coef_)


def test_strengths_from_keras_and_weight_decay():
    scope, w = vars(jo) | dict(a=0.3, b=0.7), np.array([1.0, -2.0])
    keras, decay = (
        eval(re.search(rf"^\| {row}.* \| `(.*)` \|$", SPARSITY, re.M)[1], scope) for row in ("Keras", "weight decay")
    )
    assert_close(keras(w), 0.3 * np.abs(w).sum() + 0.7 * np.square(w).sum())  # Keras's documented formula
    decayed = optax.add_decayed_weights(0.3)
    assert_close(jax.grad(decay)(w), decayed.update(0 * w, decayed.init(w), w)[0])


def test_the_quickstart_beats_its_baselines(capsys):
    runpy.run_path(str(ROOT / "notebooks/quickstart.py"))
    text = capsys.readouterr().out
    (constant, learned), (_, accuracy) = (
        map(float, re.findall(rf"{word} ([\d.]+)", text)) for word in ("NLL", "accuracy")
    )
    assert learned < constant - 0.15 and accuracy > 95 and re.search(r"dropped from the mean: \w+", text)
