"""Work through the rows of a batch a tile at a time, in memory that does not grow with the batch.

Rows are viewed as (shards, rows per shard), and each tile takes the same span of every shard, so a sharded
batch stays where it is. Nothing is padded: the last tile overlaps the one before, at weight 0.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxobj.inputs.arrays import is_concrete, is_floating, leading, widened
from jaxobj.inputs.types import AnyArray, ArrayTree
from jaxobj.numerics.sums import compensated_add
from jaxobj.reduction.totals import Totals
from jaxobj.reduction.weighting import lined_up, live_rows, weight_total
from jaxobj.sharding import kept, shard_count, varying, varying_axes
from jaxobj.tracing.programs import Program, trace

TileFn = Callable[[Any, list[Array], Array | None, Array], Any]
"""`(shared, rows, weights, tile number) -> result`. It may close over anything."""


class _Layout(NamedTuple):
    shards: int
    length: int  # rows per shard
    span: int  # rows per shard in one tile

    @property
    def tiles(self) -> int:
        return -(-self.length // self.span)

    def split(self, x: Array) -> Array:
        return x.reshape(self.shards, x.shape[0] // self.shards, *x.shape[1:])

    def start(self, i: Array) -> Array:
        return jnp.minimum(i * self.span, self.length - self.span)

    def cut(self, x: Array, i: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, self.start(i), self.span, 1)

    def take(self, x: Array, order: Array | None, i: Array) -> Array:
        x = self.split(x)
        tile = self.cut(x, i) if order is None else jax.vmap(lambda x, j: x[j])(x, self.cut(order, i))
        return tile.reshape(self.shards * self.span, *x.shape[2:])

    def add(self, whole: Array, tile: Array, order: Array | None, i: Array) -> Array:
        x, tile = self.split(whole), self.split(tile)
        if order is None:
            x = jax.lax.dynamic_update_slice_in_dim(x, self.cut(x, i) + tile, self.start(i), 1)
        else:
            x = jax.vmap(lambda x, j, t: x.at[j].add(t, unique_indices=True))(x, self.cut(order, i), tile)
        return x.reshape(whole.shape)

    def without_overlap(self, weights: Array | None, i: Array) -> Array | None:
        if self.length % self.span == 0:
            return weights
        fresh = jnp.tile(self.start(i) + jnp.arange(self.span, dtype=jnp.int32) >= i * self.span, self.shards)
        return fresh if weights is None else kept(fresh, weights, jnp.zeros_like(weights))


class _Inputs(NamedTuple):
    """Everything traced that the loop reads, so that a derivative rule can take it as arguments."""

    closed: list[Any]
    shared: ArrayTree
    rows: list[Array]
    weights: AnyArray | None


class Tiles:
    """`fn` over tiles of at most `size` rows.

    With `live_only`, live rows are moved to the front of their shard and tiles without any are skipped. The
    gradients of more than `plainly_added` tiles are summed with compensation for rounding.
    """

    def __init__(
        self,
        fn: TileFn,
        shared: ArrayTree,
        rows: list[Array],
        weights: AnyArray | None,
        size: int,
        *,
        live_only: bool = False,
        plainly_added: int = 16,
    ) -> None:
        self.total_rows = rows[0].shape[0]
        shards = shard_count(rows[0])
        shards = shards if shards <= size else math.gcd(shards, size)
        length = self.total_rows // shards
        count = -(-length // (size // shards))
        self.layout = layout = _Layout(shards, length, -(-length // count))  # Even tiles overlap the least.
        self.live_only = live_only and layout.tiles > 1
        self.compensates = layout.tiles > plainly_added
        if weights is not None:
            weights = weights if weights.ndim else weights[None]
            weights = lined_up(weights, (self.total_rows, *weights.shape[1:]))
        # Typed as varying, shared values have their gradients summed over devices once, not once a tile.
        self.axes = varying_axes((rows, weights))
        shared = jax.tree.map(lambda x: varying(x, self.axes), shared)
        rows, weights = jax.tree.map(lambda x: varying(x, self.axes), (rows, weights))

        def on_tile(shared: ArrayTree, rows: list[Array], weights: Array | None, i: Array) -> Any:
            return fn(shared, rows, layout.without_overlap(weights, i), i)

        first = jnp.int32(0)
        example = jax.tree.map(lambda x: layout.take(x, None, first), (rows, weights))
        program = trace(on_tile, shared, *example, first)
        self.code, self.result = program.code, program.code.result
        if self.result.shape[:1] != example[0][0].shape[:1]:
            raise ValueError(
                f"On {len(example[0][0])} rows the loss has shape {self.result.shape}, but it must keep the rows "
                "on its first axis. Reshape its values, and put what the model needs for each row in the inputs."
            )
        # Traced, a closed-over array is an operand of the loop, where JAX might otherwise make it a part of its code.
        closed = [jax.device_put(x) if is_concrete(x) else x for x in program.closed]
        self.inputs = _Inputs(closed, shared, rows, weights)

    def _on_tile(self, tile: _Inputs, i: Array) -> Any:
        return Program(tile.closed, self.code)(*tile[1:], i)

    def _scan(self, inputs: _Inputs, step: Callable, carry: Any, dtype: Any) -> tuple[Any, Array]:
        """Fold `step(carry, tile, i, add) -> (carry, scalar)` over the tiles, and sum the scalars."""
        layout, order = self.layout, None
        if self.live_only and inputs.weights is not None:
            live = layout.split(live_rows(inputs.weights))
            order, needed = jnp.argsort(~live, axis=1).astype(jnp.int32), live.sum(1, dtype=jnp.int32).max()
            # Every device must take the same branch, since a tile may hold a collective.
            needed = jax.lax.pmax(needed, tuple(self.axes)) if self.axes else needed
        axes = varying_axes(inputs)

        def visit(carry: Any, i: Array) -> tuple[Any, Array]:
            rows, weights = jax.tree.map(lambda x: layout.take(x, order, i), (inputs.rows, inputs.weights))
            add = functools.partial(layout.add, order=order, i=i)
            carry, value = step(carry, inputs._replace(rows=rows, weights=weights), i, add)
            return carry, varying(value, axes)

        def skip(carry: Any, i: Array) -> tuple[Any, Array]:
            return carry, varying(jnp.zeros((), dtype), axes)

        def visit_if_live(carry: Any, i: Array) -> tuple[Any, Array]:
            return jax.lax.cond(i * layout.span < needed, visit, skip, carry, i)

        body = jax.checkpoint(visit if order is None else visit_if_live, prevent_cse=False)
        carry, values = jax.lax.scan(body, carry, jnp.arange(layout.tiles, dtype=jnp.int32))
        return carry, values.sum()

    def values(self) -> Array:
        """The results of an `fn` that returns an array of rows, which are 0 at weight 0, joined."""
        dtype = self.result.dtype
        shape = (self.total_rows, *self.result.shape[1:])
        whole = jnp.zeros(shape, dtype, out_sharding=self.result.sharding)

        def step(whole: Array, tile: _Inputs, i: Array, add: Callable) -> tuple[Array, Array]:
            return add(whole, self._on_tile(tile, i)), jnp.zeros((), dtype)

        return self._scan(self.inputs, step, varying(whole, varying_axes(self.inputs)), dtype)[0]

    def totals(self) -> Totals:
        """The results of an `fn` that returns `Totals`, added.

        Under differentiation each tile's gradient is formed as soon as its value is, so nothing is stored for
        a backward pass and nothing is computed twice.
        """
        leaves, structure = jax.tree.flatten(self.inputs)
        by_row = jax.tree.leaves((self.inputs.rows, self.inputs.weights))
        first_by_row, dtype = len(leaves) - len(by_row), self.result.sum.dtype

        def sum_and_gradients(leaves: tuple, moving: list[int]) -> tuple[Array, dict[int, Array]]:
            def step(carry: tuple[dict, dict], tile: _Inputs, i: Array, add: Callable) -> tuple[tuple, Array]:
                flat, gradients, lost = jax.tree.leaves(tile), carry[0], dict(carry[1])

                def of(chosen: dict[int, Array]) -> Array:
                    merged = [chosen.get(k, x) for k, x in enumerate(flat)]
                    return self._on_tile(jax.tree.unflatten(structure, merged), i).sum

                value, new = jax.value_and_grad(of)({k: flat[k] for k in moving})
                for k, so_far in gradients.items():
                    if k in lost:
                        new[k], lost[k] = compensated_add(so_far, lost[k], widened(new[k]))
                    else:
                        new[k] = so_far + widened(new[k]) if k < first_by_row else add(so_far, new[k])
                return (new, lost), value

            zeros = {k: jnp.zeros_like(widened(leaves[k]) if k < first_by_row else leaves[k]) for k in moving}
            lost = {k: zero for k, zero in zeros.items() if k < first_by_row and self.compensates}
            (gradients, _), value = self._scan(jax.tree.unflatten(structure, leaves), step, (zeros, lost), dtype)
            return value, gradients

        @jax.custom_jvp
        def whole_sum(*leaves: Array) -> Array:
            return sum_and_gradients(leaves, [])[0]

        def rule(leaves: tuple, tangents: tuple) -> tuple[Array, Array]:
            leaves = tuple(map(jnp.asarray, leaves))  # A scalar parameter may arrive as a Python number.
            moving = [k for k, t in enumerate(tangents) if is_floating(leaves[k]) and not isinstance(t, SymbolicZero)]
            value, gradients = sum_and_gradients(leaves, moving)
            weights, change = jax.tree.unflatten(structure, leaves).weights, jnp.zeros_like(value)
            for k, gradient in gradients.items():
                tangent = tangents[k]
                if k >= first_by_row and weights is not None:  # Padding's tangent may be NaN.
                    tangent = kept(leading(live_rows(weights), tangent.ndim) & jnp.isfinite(leaves[k]), tangent, 0)
                change += (widened(gradient) * widened(tangent)).sum().astype(dtype)
            return value, change

        whole_sum.defjvp(rule, symbolic_zeros=True)
        # Inside shard_map, the gradient of a closed-over value comes back summed over devices. It is not that of
        # this device's sum, so such a case is left to autodiff.
        is_local = len({varying_axes(x) for x in leaves if is_floating(x) and not is_concrete(x)}) <= 1
        value = whole_sum(*leaves) if is_local else sum_and_gradients(tuple(leaves), [])[0]
        shape = (self.total_rows, *self.result.shape[1:])
        return Totals(value, weight_total(self.inputs.weights, shape, value), shape)
