"""What release 0.2.0 pickled still opens, whole. It fitted w·1 to a target of 3 under l1(1), for one step."""

import collections
import pickle
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxobj as jo
from tests.compare import assert_close


def test_format_1():
    stored = pickle.loads(Path(__file__).with_name("format_1.pickle").read_bytes())
    fit = stored["fit"]
    kinds = [type(x) for x in (fit, fit.state, fit.state.inner, *map(stored.get, ["solution", "evaluation", "terms"]))]
    assert kinds == [jo.Fit, jo.AccumulateState, jo.ProximalState, jo.Solution, jo.Evaluation, jo.Terms]
    assert_close((fit.params[0], fit.history[0], fit.state.inner.step), (3, 9, 1))
    assert_close(
        (stored["solution"].params[0], stored["evaluation"], stored["uncertainty"]), (2.5, (9, 0, 2, 2), 2, 1, 1)
    )
    for objective in stored["objective"], pickle.loads(pickle.dumps(stored["objective"])):
        assert repr(objective.penalty) == "l1(0.5) + l2(0.25) + group_lasso(2, axis=0, select='*')"
        assert_close(objective(np.array([2.0]), stored["batch"]), 1 + 1 + 1 + 4)


def test_a_fit_of_three_fields_is_restored_and_resumed(tmp_path):
    line, adam, batch = jo.objective(lambda w, x: w * x, jo.squared_error), optax.adam(0.1), (np.ones(2), np.ones(2))
    first = jo.fit(line, 0.0, batch, adam, epochs=2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "fit", collections.namedtuple("Fit", "params history state")(*first[:3]))
        checkpointer.wait_until_finished()
        stored = checkpointer.restore(tmp_path / "fit", jo.Fit(*first[:3]))
    resumed = jo.fit(line, stored.params, batch, adam, resume=stored)
    assert_close(resumed[:3], jo.fit(line, 0.0, batch, adam, epochs=3)[:3])
