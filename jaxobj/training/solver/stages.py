"""What may follow a solve that has stalled. A direct call compiles these only if it needs them."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxobj.training.solver.kinks import LARGEST, finish
from jaxobj.training.solver.lanes import when
from jaxobj.training.solver.problem import Problem
from jaxobj.training.solver.restarts import Ending, Status
from jaxobj.training.solver.verdict import hides_nothing


def past_symmetries(rows: Callable[[Array], Array], eps: float, ending: Ending) -> Ending:
    def status() -> Array:
        is_minimum = hides_nothing(rows, ending.point.w, ending.spectrum, eps)
        return jnp.where(is_minimum, Status.CONVERGED.value, ending.status)

    return ending._replace(status=when(ending.is_doubtful, status, ending.status))


def past_kinks(problem: Problem, max_steps: Array | int, ending: Ending) -> Ending:
    def finished() -> tuple:
        budget = jnp.where(ending.is_kinked, max_steps - ending.steps, 0)
        point, is_proved, steps = finish(problem, ending.point, ending.curvature, budget)
        return point, jnp.where(is_proved, Status.CONVERGED.value, ending.status), ending.steps + steps

    if ending.point.w.size > LARGEST:
        return ending
    return Ending._make([*when(ending.is_kinked, finished, ending[:3]), *ending[3:]])
