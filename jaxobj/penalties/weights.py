"""The default choice of what to penalise: a model's weights, and not its biases or normalisation."""

import functools
import re
from typing import Any

import jax
import numpy as np

from jaxobj.inputs.arrays import Tree, is_floating
from jaxobj.penalties.leaves import Leaf, is_state, leaves_of, lineage, unboxed

_BIAS = {"bias", "biases", "intercept", "intercepts", "offset", "offsets"}
_WEIGHT = {"w", "weight", "weights", "kernel", "embedding", "table", "coef"}
_NORM_PARAMETER = {"scale", "gain", "gamma", "beta", "shift", "g", "w", "weight", "mean", "var", "variance"}
_NORM_WORD = re.compile(r"ln|lnf|bn|gn|\w*norm|normali[sz]ation")
_NORM_CLASS = re.compile(r"Norm(\d[dD])?$|Normali[sz]ation$")
_PAIRS = {"gamma": {"beta"}, "beta": {"gamma"}, "mean": {"var", "variance"}, "var": {"mean"}, "variance": {"mean"}}


def weights(params: Tree) -> Tree:
    """A boolean tree that marks the weights in `params`. It also serves as an optax `mask=`.

    Weights are the floating-point arrays other than scalars, biases and intercepts, and normalisation scales
    and statistics. These are told by their names, neighbours and container types, since stacked layers give
    every kind any rank. `penalty.describe(params)` shows the outcome.

    >>> weights({"w": np.ones(3), "b": np.ones(1), "norm": {"weight": np.ones(3)}})
    {'b': False, 'norm': {'weight': False}, 'w': True}
    """
    return jax.tree.unflatten(jax.tree.structure(params), [_is_weight(leaf) for leaf in leaves_of(params)])


@functools.lru_cache(4096)
def _words(name: str) -> tuple[str, ...]:
    """The words in a name, without its digits: "LayerNorm_0" gives ("layer", "norm")."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def _shape(node: Any) -> tuple[int, ...]:
    arrays = jax.tree.leaves(node)
    return np.shape(arrays[0]) if len(arrays) == 1 else ()


def _is_weight(leaf: Leaf) -> bool:
    if not is_floating(leaf.value) or leaf.value.ndim == 0 or is_state(leaf):
        return False
    leaf = unboxed(leaf)
    if _is_second_of_layer_pair(leaf):
        return False
    *owners, name = [(), ()] + [words for part in leaf.path if (words := _words(part))]
    return not (name and (_is_bias(leaf, name, owners[-1]) or _is_normalisation(leaf, name, owners[-1])))


def _is_second_of_layer_pair(leaf: Leaf) -> bool:
    """Whether this is the b of an unnamed (W, b)."""
    if leaf.path[-1:] != ("1",) or len(leaf.siblings) != 2 or not is_floating(leaf.siblings.get("0")):
        return False
    kernel, bias = leaf.siblings["0"].shape, leaf.value.shape
    return (len(bias) < len(kernel) and bias[-1] in kernel) or bias == (1,) != kernel


def _is_bias(leaf: Leaf, name: tuple[str, ...], owner: tuple[str, ...]) -> bool:
    if name[-1] in _WEIGHT:
        return False
    if _BIAS.intersection(name) or (owner and owner[-1] in _BIAS):
        return True
    if name[0] == "b" or (name[-1] == "b" and name[0] not in _WEIGHT):
        return not _is_low_rank_factor(leaf)
    key = leaf.path[-1]  # "bq" beside "Wq", or "bh" beside "Wxh"
    return bool(re.fullmatch(r"b[a-z]{1,3}\d*", key)) and any(
        other[:1] in ("w", "W") and other.endswith(key[1:]) for other in leaf.siblings
    )


def _is_low_rank_factor(leaf: Leaf) -> bool:
    """Whether this "b" multiplies an "a" beside it, as in a low-rank adapter."""
    partner = re.sub(r"[bB](?![a-z])", lambda found: chr(ord(found[0]) - 1), leaf.path[-1])
    a, b = _shape(leaf.siblings.get(partner)), leaf.value.shape
    return partner != leaf.path[-1] and len(a) == len(b) >= 2 and (a[-1] == b[-2] or a[-2] == b[-1])


def _is_normalisation(leaf: Leaf, name: tuple[str, ...], owner: tuple[str, ...]) -> bool:
    if name[0] in ("running", "moving") or (name[-1] == "scale" and name[0] != "log"):
        return True
    if _NORM_WORD.fullmatch(name[-1]):
        return True
    if name[-1] not in _NORM_PARAMETER:
        return False
    if any(_NORM_CLASS.search(base) for base in lineage(leaf.containers[-1])):
        return True
    partners = [leaf.siblings[key] for key in _PAIRS.get(name[0], ()) if key in leaf.siblings]
    if len(name) == 1 and any(_shape(partner) == leaf.value.shape for partner in partners):
        return True
    return any(map(_NORM_WORD.fullmatch, name[:-1] or owner)) and not _is_layer(leaf)


def _is_layer(leaf: Leaf) -> bool:
    """Whether the container's type, or a bias of lower rank, shows a linear map named like "norm_proj" to be one."""
    if any(re.search("Linear|Conv|Embed", base) for base in lineage(leaf.containers[-1])):
        return True
    biases = [_shape(leaf.siblings[key]) for key in ("bias", "b") if key in leaf.siblings]
    return any(0 < len(shape) < leaf.value.ndim for shape in biases)
