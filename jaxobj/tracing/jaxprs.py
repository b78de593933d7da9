"""Read and rewrite jaxprs, through `jax.extend`."""

import dataclasses
import functools
import hashlib
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives

# A program is compiled as it stands, so a rule for a derivative that was not taken is no part of it.
_CALLS_WITH_RULES = primitives.custom_jvp_call_p, primitives.custom_vjp_call_p
_PRODUCTS = primitives.dot_general_p, primitives.conv_general_dilated_p
_ROUNDED = None, (jax.lax.Precision.DEFAULT,) * 2


def _is_array_literal(atom: Any) -> bool:
    """Under `jax_use_simplified_jaxpr_constants`, closed-over arrays are literals."""
    return isinstance(atom, Literal) and (isinstance(atom.val, jax.Array) or np.ndim(atom.val) > 0)


def without_constants(traced: Any) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr whose first arguments are the arrays that `traced` closes over, and those arrays."""
    jaxpr = traced.jaxpr
    lifted: dict[int, tuple[Var, Any]] = {}

    def lift(atoms: list[Any]) -> list[Any]:
        return [lifted.setdefault(id(x.val), (Var(x.aval), x.val))[0] if _is_array_literal(x) else x for x in atoms]

    equations, results = [e.replace(invars=lift(e.invars)) for e in jaxpr.eqns], lift(jaxpr.outvars)
    arguments = [*jaxpr.constvars, *(variable for variable, _ in lifted.values()), *jaxpr.invars]
    opened = Jaxpr([], arguments, results, equations, debug_info=jaxpr.debug_info.with_unknown_names())
    constants = [*traced.consts, *(value for _, value in lifted.values())]
    return _rewritten(opened, _with_own_literals), list(map(_own, constants))


def _own(x: Any) -> Any:
    """While anything holds JAX's 32-bit form of a NumPy array, JAX ignores changes to that array. So hold a copy."""
    return x if isinstance(x, jax.Array | jax.Ref) else np.array(x)


def _with_own_literals(equation: Any) -> JaxprEqn:
    if not any(map(_is_array_literal, equation.invars)):
        return equation
    return equation.replace(
        invars=[Literal(_own(x.val), x.aval) if _is_array_literal(x) else x for x in equation.invars]
    )


@functools.cache
def _left_alone_by(change: Callable[[JaxprEqn], JaxprEqn]) -> weakref.WeakSet:
    return weakref.WeakSet()


def _rewritten(jaxpr: Jaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> Jaxpr:
    """`change` applied to each equation at any depth. What it leaves alone stays the same object, for JAX's caches."""
    done: dict[int, Any] = {}
    unchanged = _left_alone_by(change)

    def same(old: Iterable[Any], new: Iterable[Any]) -> bool:
        return all(map(operator.is_, old, new))

    def of_equation(e: JaxprEqn) -> JaxprEqn:
        params = {key: of(value) for key, value in e.params.items()}
        return change(e if same(e.params.values(), params.values()) else e.replace(params=params))

    def of(node: Any) -> Any:
        if isinstance(node, Jaxpr):
            if node not in unchanged and id(node) not in done:
                if same(node.eqns, equations := list(map(of_equation, node.eqns))):
                    unchanged.add(node)
                else:
                    done[id(node)] = node.replace(eqns=equations)
            return done.get(id(node), node)
        if isinstance(node, ClosedJaxpr):
            return node if (inner := of(node.jaxpr)) is node.jaxpr else node.replace(jaxpr=inner)
        if type(node) is tuple and not same(node, items := tuple(map(of, node))):
            return items
        return node

    return of(jaxpr)


def _in_full_precision(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive not in _PRODUCTS or equation.params["precision"] not in _ROUNDED:
        return equation
    return equation.replace(params=equation.params | {"precision": (jax.lax.Precision.HIGHEST,) * 2})


def with_full_precision(jaxpr: Jaxpr) -> Jaxpr:
    return _rewritten(jaxpr, _in_full_precision)


@dataclasses.dataclass(frozen=True)
class _Held:
    """An object that equals only itself. Holding it keeps its address from being used again."""

    address: int
    value: object = dataclasses.field(compare=False)


class Identity:
    """Stands for all the jaxprs with the same operations, operands and parameters."""


_BY_CONTENT: weakref.WeakValueDictionary[Hashable, Identity] = weakref.WeakValueDictionary()
_BY_JAXPR: weakref.WeakKeyDictionary[Jaxpr, Identity] = weakref.WeakKeyDictionary()  # JAX hands many out again.


def identity(jaxpr: Jaxpr) -> Identity:
    """A parameter of an unknown kind is compared as JAX compares it, so the worst it can cause is a compilation."""
    if (known := _BY_JAXPR.get(jaxpr)) is not None:
        return known
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = inputs + [variable for e in jaxpr.eqns for variable in e.outvars]
    places = dict(zip(map(id, variables), itertools.count()))

    def used(atoms: list[Any]) -> tuple:
        return tuple([(x.aval, _content(x.val)) if isinstance(x, Literal) else places[id(x)] for x in atoms])

    def of_equation(e: JaxprEqn) -> tuple:
        params = {"call": e.params["call_jaxpr"]} if e.primitive in _CALLS_WITH_RULES else e.params
        return e.primitive, e.ctx, _content(params), used(e.invars), len(e.outvars)

    content = len(inputs), *[x.aval for x in variables], *map(of_equation, jaxpr.eqns), used(jaxpr.outvars)
    return _BY_JAXPR.setdefault(jaxpr, _BY_CONTENT.setdefault(content, Identity()))


def _content(x: Any) -> Any:
    if x is None or type(x) in (bool, int, str):
        return type(x), x
    if isinstance(x, dict):
        return dict, *[(key, _content(value)) for key, value in x.items()]
    if isinstance(x, tuple | list):
        return type(x), *map(_content, x)
    if isinstance(x, ClosedJaxpr):
        return identity(x.jaxpr), _content(x.consts)
    if isinstance(x, Jaxpr):
        return identity(x)
    if isinstance(x, float | complex):
        return type(x), repr(x)  # which tells 0.0 from −0.0, and finds NaN equal to itself
    if hasattr(type(x), "__array__") and not isinstance(x, jax.Array | jax.Ref):
        x = np.asarray(x)  # NumPy's, inside the user's own jit or loop, where it stays a constant
        return x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()
    return (type(x), x) if isinstance(x, Hashable) and not isinstance(x, jax.Array | jax.Ref) else _Held(id(x), x)
