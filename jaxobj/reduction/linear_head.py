"""A last linear layer whose logits are formed a tile of tokens at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxobj.inputs.arrays import is_floating, leading, working_dtype
from jaxobj.inputs.conversion import as_array, as_arrays
from jaxobj.inputs.domains import require_count
from jaxobj.inputs.types import AnyArray, ArrayLike, Loss, PyTree
from jaxobj.numerics.cpu import by_platform, stored
from jaxobj.reduction.entries import loss_entries
from jaxobj.reduction.tiles import Tiles
from jaxobj.reduction.weighting import lined_up, live_rows
from jaxobj.sharding import kept, shard_count

_Result = TypeVar("_Result")


class _Arrays(NamedTuple):
    hidden: ArrayLike
    kernel: ArrayLike
    bias: ArrayLike | None


class LinearHead(_Arrays):
    """Logits that stand for `hidden @ kernel + bias`, without holding it.

    Return it from a model, or pass it to `reduce_loss`, with any loss that treats each token by itself. It may be a
    target too.

    Attributes:
        hidden: of shape (..., features), where the leading axes are the tokens.
        kernel: of shape (features, classes).
        bias: of shape (classes,), or None.
        tile: the most tokens whose logits one device holds at a time. By default it suits the platform.

    >>> head = jo.LinearHead(jnp.ones((6, 3)), jnp.zeros((3, 4)), tile=2)
    >>> round(float(jo.reduce_loss(jo.cross_entropy, head, jnp.zeros(6, int))), 4)
    1.3863
    """

    tile: int | None = None  # a shape, so it is no item of the tuple and no leaf of the tree

    def __new__(
        cls, hidden: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None, tile: int | None = None
    ) -> Self:
        head = super().__new__(cls, hidden, kernel, bias)
        head.tile = tile
        return head

    def _replace(self, **changes: Any) -> Self:  # type: ignore[override]
        fields: dict[str, Any] = self._asdict() | {"tile": self.tile} | changes
        return type(self)(**fields)

    def logits(self) -> Array:
        """All the logits at once, accumulated in at least float32."""
        hidden, kernel, bias = _checked(self)
        dtype = working_dtype(hidden, kernel)
        operand = hidden.dtype if hidden.dtype == kernel.dtype and is_floating(hidden) else dtype
        logits = _product(hidden.astype(operand), kernel.astype(operand))
        return logits if bias is None else logits + jax.lax.expand_dims(bias.astype(dtype), range(logits.ndim - 1))


jax.tree_util.register_pytree_with_keys(
    LinearHead,
    lambda head: (list(zip(map(jax.tree_util.GetAttrKey, head._fields), head, strict=True)), head.tile),
    lambda tile, arrays: LinearHead._make(arrays)._replace(tile=tile),
)


class _Checked(NamedTuple):
    hidden: Array
    kernel: Array
    bias: Array | None


def _checked(head: LinearHead) -> _Checked:
    hidden, kernel, bias = (x if x is None else jnp.asarray(as_array("LinearHead", x)) for x in head)
    assert hidden is not None and kernel is not None
    if kernel.ndim != 2 or hidden.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"hidden has shape {hidden.shape} and kernel has shape {kernel.shape}, but the kernel must be "
            "(features, classes). For tied embeddings, pass embedding.T."
        )
    if bias is not None and bias.shape != kernel.shape[1:]:
        raise ValueError(f"bias has shape {bias.shape}, but needs one entry per class: {kernel.shape[1:]}.")
    return _Checked(hidden, kernel, bias)


@jax.custom_jvp
def _product(hidden: Array, kernel: Array) -> Array:
    return jnp.dot(hidden, kernel, preferred_element_type=working_dtype(hidden))


def _product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Autodiff would give the two backward products a float32 operand, and lose the bfloat16 matrix units."""
    (hidden, kernel), result = primals, _product(*primals)
    # float16 lacks the range for a gradient of logits, so only bfloat16 stays narrow.
    dtype = hidden.dtype if hidden.dtype == jnp.bfloat16 else result.dtype
    product = functools.partial(jnp.einsum, out_sharding=jax.typeof(result).sharding)
    changes = []
    if not isinstance(tangents[0], SymbolicZero):
        changes.append(product("...h,hv->...v", tangents[0].astype(dtype), kernel.astype(dtype)))
    if not isinstance(tangents[1], SymbolicZero):
        features_first = stored(jnp.moveaxis(hidden, -1, 0).astype(dtype))
        changes.append(product("h...,hv->...v", features_first, tangents[1].astype(dtype)))
    return result, sum(changes[1:], changes[0]).astype(result.dtype)


_product.defjvp(_product_jvp, symbolic_zeros=True)


def _tile_sizes(hidden: Array, classes: int, given: list[int]) -> tuple[int, int]:
    """For a CPU and for other platforms: enough tokens for the products to outweigh reading the kernel."""
    if given:
        return (min(require_count("tile", x) for x in given) * shard_count(hidden),) * 2
    on_cpu = max(256, min(512, 2 * hidden.shape[1] // 3), 2**21 // classes)
    return on_cpu, max(2048, 2**26 // classes) * shard_count(hidden)


def is_head(node: object) -> TypeGuard[LinearHead]:
    return isinstance(node, LinearHead)


def heads_in(tree: PyTree) -> list[LinearHead]:
    return list(filter(is_head, jax.tree.leaves(tree, is_head)))


def with_logits(tree: PyTree) -> Any:
    """The tree with each head as its logits."""
    return jax.tree.map(lambda x: x.logits() if is_head(x) else x, tree, is_leaf=is_head) if heads_in(tree) else tree


def through_heads(
    finish: Callable[[Array, Array | None], Any],
    gather: Callable[[Tiles], list[_Result]],
    losses: Sequence[Loss],
    pair: tuple[PyTree, PyTree],
    weights: AnyArray | None,
) -> list[tuple[_Result, tuple[int, ...]]]:
    """For each loss of this prediction and target, `finish(values, weights)` gathered over tiles, and its shape."""
    pair = as_arrays("prediction", pair[0]), as_arrays("target", pair[1])
    nodes, structure = jax.tree.flatten(pair, is_head)
    heads = {i: _checked(x) for i, x in enumerate(nodes) if is_head(x)}
    tokens, *others = {head.hidden.shape[:-1] for head in heads.values()}
    if others:
        raise ValueError(f"One LinearHead has tokens of shape {tokens} and another {others[0]}. They must be equal.")

    def entries(pair: tuple[PyTree, PyTree], weights: AnyArray | None) -> list[Array]:
        prediction, target = with_logits(pair)
        return [loss_entries(loss, prediction, target, weights) for loss in losses]

    # Shapes and concrete targets are checked on the whole, abstractly.
    whole = jax.eval_shape(
        lambda heads: entries(_rebuilt(structure, nodes, heads), weights), {i: nodes[i] for i in heads}
    )
    shapes = [x.shape for x in whole]
    for shape in shapes:
        if shape[: len(tokens)] != tokens:
            raise ValueError(
                f"With a LinearHead the loss must keep the token axes {tokens}, but its shape is {shape}. Use a "
                "loss of one token at a time, or pass head.logits()."
            )

    def flat(x: AnyArray) -> Array:
        return jnp.reshape(x, (math.prod(tokens), *x.shape[len(tokens) :]))

    if weights is not None:
        weights = flat(lined_up(leading(weights, len(tokens)), shapes[0]))
    by_token = {i: head.hidden for i, head in heads.items()}
    by_token |= {i: x for i, x in enumerate(nodes) if i not in heads and np.shape(x)[: len(tokens)] == tokens}

    def on_tile(layers: dict[int, tuple], rows: list[Array], each: list[Any], _: Array) -> list[Any]:
        pieces: dict[int, Any] = dict(zip(by_token, rows, strict=True))
        weights = each[0]
        for i, layer in layers.items():
            pieces[i] = LinearHead(pieces[i] if weights is None else kept(live_rows(weights), pieces[i], 0), *layer)
        return [finish(values, weights) for values in entries(_rebuilt(structure, nodes, pieces), weights)]

    rows = [flat(jnp.asarray(x)) for x in by_token.values()]
    layers = {i: head[1:] for i, head in heads.items()}
    given = [nodes[i].tile for i in heads if nodes[i].tile is not None]
    on_cpu, elsewhere = _tile_sizes(rows[0], max(head.kernel.shape[1] for head in heads.values()), given)

    def in_tiles(size: int) -> list[_Result]:
        # A second array the size of the kernel is worth its memory only where rounding could reach 1e-5.
        return gather(Tiles(on_tile, layers, rows, [weights], size, live_only=True, plainly_added=256))

    if len(rows[0]) <= on_cpu:
        return list(zip(in_tiles(on_cpu), shapes, strict=True))
    _require_by_token(lambda rows: on_tile(layers, rows, [None], jnp.int32(0)), rows)
    results = by_platform(cpu=lambda: in_tiles(on_cpu), default=lambda: in_tiles(elsewhere))
    return list(zip(results, shapes, strict=True))


def _rebuilt(structure: Any, nodes: list[Any], changed: dict[int, Any]) -> Any:
    return structure.unflatten([changed.get(i, x) for i, x in enumerate(nodes)])


def _require_by_token(on_tile: Callable[[list[Array]], object], rows: list[Array]) -> None:
    """Raise if the loss holds something for each position, which could fit a tile by chance but not one of any size."""
    try:
        jax.eval_shape(on_tile, [jax.ShapeDtypeStruct((len(x) + 1, *x.shape[1:]), x.dtype) for x in rows])
    except (TypeError, ValueError) as error:
        raise ValueError(
            "With a LinearHead the loss sees a tile of tokens at a time, in any order, but this one works only on "
            "the whole. Pass an option that differs between positions as a part of the target, with the shape of "
            "the tokens, or pass head.logits()."
        ) from error
