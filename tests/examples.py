"""A pytest plugin that gives the docstrings' examples the imports which the reference states once."""

import pytest


@pytest.fixture(scope="session")
def _imports(doctest_namespace):
    import jax
    import matplotlib.pyplot as plt
    import numpy as np
    import optax

    import jaxobj as jo
    from jaxobj import plot

    plt.switch_backend("agg")
    doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np, optax=optax, jo=jo, plot=plot)
    return plt


@pytest.fixture(autouse=True)
def _example(request):
    if isinstance(request.node, pytest.DoctestItem):
        plt = request.getfixturevalue("_imports")
        request.addfinalizer(lambda: plt.close("all"))
