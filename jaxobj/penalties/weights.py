"""The default choice of what to penalise: a model's weights, and not its biases or normalisation."""

import re

import jax
import optax

from jaxobj.inputs.arrays import is_floating
from jaxobj.inputs.types import Params
from jaxobj.penalties.leaves import Leaf, is_state, leaves_of, unboxed
from jaxobj.penalties.selection import globs_for, path_of

_WEIGHTS = {"w", "W", "kernel", "embedding", "coef"}
_OTHERS = {"bias", "biases", "intercept", "intercepts", "offset", "scale", "running_mean", "running_var"}
_NORMS = {"norm", "ln", "lnf", "bn", "layernorm", "batchnorm", "groupnorm", "rmsnorm"}
_EITHER = {"b", "g", "gamma", "beta", "mean", "var", "log_scale", "log_sigma", "log_std"}


def weights(params: Params) -> Params:
    """Which arrays are weights, and not biases or norms. It is the default `select=`, and serves as an optax `mask=`.

    It goes by a framework's types, and then by a few whole names, such as `kernel`, `w`, `bias` and `b`. Any other
    matrix is a weight, and so is the only array left. Where an array could be either, it raises and shows the
    `select=` to write. `penalty.describe(params)` shows the outcome.

    Args:
        params: the model's parameters, as any pytree.

    Returns: a tree like `params`, with a boolean for each leaf.

    >>> jo.weights({"w": np.ones(3), "b": np.ones(1), "norm": {"weight": np.ones(3)}})
    {'b': False, 'norm': {'weight': False}, 'w': True}
    """
    leaves = list(leaves_of(params))
    verdicts = [
        is_floating(x.value) and x.value.ndim > 0 and not is_state(x) and _is_weight(unboxed(x)) for x in leaves
    ]
    unsure = [leaf for leaf, verdict in zip(leaves, verdicts, strict=True) if verdict is None]
    if unsure and (len(unsure) > 1 or any(verdicts) or _hides_its_pair(unsure[0])):
        named = ", ".join(f"{path_of(leaf)!r} {leaf.value.shape}" for leaf in unsure[:5]) + ", ..." * (len(unsure) > 5)
        raise ValueError(
            f"jo.weights cannot tell whether these are weights: {named}. To penalise them, pass "
            f"select={globs_for(leaves, [v is not False for v in verdicts])}"
            + f". To leave them out, pass select={globs_for(leaves, list(map(bool, verdicts)))}" * any(verdicts)
            + ". Any other list of paths will do too."
        )
    return jax.tree.unflatten(jax.tree.structure(params), [verdict is not False for verdict in verdicts])


def _is_weight(leaf: Leaf) -> bool | None:
    """None where it could be either. A part of a name only ever leads to that."""
    parts = re.split("[./]", path_of(leaf))
    *_, owner, name = "", "", *filter(None, map(_unnumbered, parts))
    holder, shape = (object, *leaf.containers)[-1], leaf.value.shape
    if holder.__module__.startswith(("equinox.nn", "flax.nnx.nn")):
        return "Norm" not in holder.__name__ and name.startswith(("weight", "kernel", "embedding", "lora"))
    if _hides_its_pair(leaf):
        return None
    kernel = _first_of_pair(leaf)
    if is_floating(kernel) and (
        (len(shape) < kernel.ndim and shape[-1] in kernel.shape) or shape == (1,) != kernel.shape
    ):
        return False
    if name == "b" and (len(shape) == 1 or {*_WEIGHTS, "weight"}.intersection(map(_unnumbered, leaf.siblings))):
        return False
    is_own = not parts[-1].isdigit()  # A list under a name may be a whole network.
    around = [text.replace("_", "").lower() for text in (owner, name, *(base.__name__ for base in holder.__mro__))]
    if name in _OTHERS or (name != "kernel" and _NORMS.intersection(around)):
        return False if is_own or len(shape) == 1 else None
    is_matrix = len(shape) > 1 and (shape[0] > 1 or sum(n > 1 for n in shape) > 1)
    is_plain = name not in _EITHER and not re.search("norm|bias", "/".join(around)) and not re.match("b(_|..?$)", name)
    return True if (name in _WEIGHTS and (is_own or len(shape) > 1)) or (is_matrix and is_plain) else None


def _unnumbered(name: str) -> str:
    return name.rstrip("0123456789_")


def _first_of_pair(leaf: Leaf) -> object:
    """The W beside the b of an unnamed (W, b)."""
    return leaf.siblings.get("0") if leaf.path[-1:] == ("1",) and len(leaf.siblings) == 2 else None


def _hides_its_pair(leaf: Leaf) -> bool:
    return isinstance(_first_of_pair(leaf), optax.MaskedNode)  # as in a part of `optax.partition`
