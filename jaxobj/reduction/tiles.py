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
from jaxobj.inputs.types import AnyArray, PyTree
from jaxobj.numerics.blocks import even_size
from jaxobj.numerics.sums import compensated_add, dot
from jaxobj.reduction.totals import Extent, Totals
from jaxobj.reduction.weighting import lined_up, live_in_any, live_rows, weight_total
from jaxobj.sharding import kept, shard_count, varying, varying_axes
from jaxobj.tracing.programs import Program, trace

TileFn = Callable[[Any, list[Array], list[Any], Array], list[Any]]
"""`(shared, rows, weights, tile number) -> results`. It may close over anything. Each `Totals` has its own weights."""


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
    shared: PyTree
    rows: list[Array]
    weights: list[AnyArray | None]


class Tiles:
    """`fn` over tiles of at most `size` rows.

    With `live_only`, live rows are moved to the front of their shard and tiles without any are skipped. The
    gradients of more than `plainly_added` tiles are summed with compensation for rounding.
    """

    def __init__(
        self,
        fn: TileFn,
        shared: PyTree,
        rows: list[Array],
        weights: list[AnyArray | None],
        size: int,
        *,
        live_only: bool = False,
        plainly_added: int = 16,
    ) -> None:
        self.total_rows = rows[0].shape[0]
        shards = shard_count(rows[0])
        shards = shards if shards <= size else math.gcd(shards, size)
        length = self.total_rows // shards
        self.layout = layout = _Layout(
            shards, length, even_size(length, size // shards)
        )  # Even tiles overlap the least.
        self.live_only = live_only and layout.tiles > 1
        self.compensates = layout.tiles > plainly_added
        weights = jax.tree.map(lambda w: lined_up(leading(w, 1), (self.total_rows, *w.shape[1:])), weights)
        # Typed as varying, shared values have their gradients summed over devices once, not once a tile.
        self.axes = varying_axes((rows, weights))
        shared = jax.tree.map(lambda x: varying(x, self.axes), shared)
        rows, weights = jax.tree.map(lambda x: varying(x, self.axes), (rows, weights))

        def on_tile(shared: PyTree, rows: list[Array], weights: list[Array | None], i: Array) -> list[Any]:
            return fn(shared, rows, [layout.without_overlap(w, i) for w in weights], i)

        first = jnp.int32(0)
        example = jax.tree.map(lambda x: layout.take(x, None, first), (rows, weights))
        program = trace(on_tile, shared, *example, first)
        self.code, self.results = program.code, program.code.result
        for result in jax.tree.leaves(self.results, lambda x: isinstance(x, Totals)):
            if result.shape[:1] != example[0][0].shape[:1]:
                raise ValueError(
                    f"On {len(example[0][0])} rows the loss has shape {result.shape}, but it must keep the rows on "
                    "its first axis. Reshape its values, and put what the model needs for each row in the inputs."
                )
        # Traced, a closed-over array is an operand of the loop, where JAX might otherwise make it a part of its code.
        closed = [jax.device_put(x) if is_concrete(x) else x for x in program.closed]
        self.inputs = _Inputs(closed, shared, rows, weights)

    def _on_tile(self, tile: _Inputs, i: Array) -> Any:
        return Program(tile.closed, self.code)(*tile[1:], i)

    def _scan(self, inputs: _Inputs, step: Callable, carry: Any, dtypes: list[Any]) -> tuple[Any, list[Array]]:
        """Fold `step(carry, tile, i, add) -> (carry, scalars)` over the tiles, and sum each of the scalars."""
        layout, order = self.layout, None
        if self.live_only and (weights := live_in_any(inputs.weights)) is not None:
            live = layout.split(live_rows(weights))
            order, needed = jnp.argsort(~live, axis=1).astype(jnp.int32), live.sum(1, dtype=jnp.int32).max()
            # Every device must take the same branch, since a tile may hold a collective.
            needed = jax.lax.pmax(needed, tuple(self.axes)) if self.axes else needed
        axes = varying_axes(inputs)

        def visit(carry: Any, i: Array) -> tuple[Any, list[Array]]:
            rows, weights = jax.tree.map(lambda x: layout.take(x, order, i), (inputs.rows, inputs.weights))
            add = functools.partial(layout.add, order=order, i=i)
            carry, values = step(carry, inputs._replace(rows=rows, weights=weights), i, add)
            return carry, [varying(value, axes) for value in values]

        def skip(carry: Any, i: Array) -> tuple[Any, list[Array]]:
            return carry, [varying(jnp.zeros((), dtype), axes) for dtype in dtypes]

        def visit_if_live(carry: Any, i: Array) -> tuple[Any, list[Array]]:
            return jax.lax.cond(i * layout.span < needed, visit, skip, carry, i)

        body = jax.checkpoint(visit if order is None else visit_if_live, prevent_cse=False)
        carry, values = jax.lax.scan(body, carry, jnp.arange(layout.tiles, dtype=jnp.int32))
        return carry, [x.sum() for x in values]

    def values(self) -> list[Any]:
        """The results of an `fn` that returns arrays of rows, which are 0 at weight 0, joined."""

        def zeros(tile: jax.ShapeDtypeStruct) -> Array:
            whole = jnp.zeros((self.total_rows, *tile.shape[1:]), tile.dtype, out_sharding=tile.sharding)
            return varying(whole, varying_axes(self.inputs))

        def step(whole: list[Any], tile: _Inputs, i: Array, add: Callable) -> tuple[list[Any], list]:
            return jax.tree.map(add, whole, self._on_tile(tile, i)), []

        return self._scan(self.inputs, step, jax.tree.map(zeros, self.results), [])[0]

    def extents(self) -> list[Extent]:
        """Those of the whole losses, for an `fn` that returns `Totals`."""
        shapes = [(self.total_rows, *result.shape[1:]) for result in self.results]
        likes = [jnp.zeros((), result.sum.dtype) for result in self.results]
        return list(map(Extent, map(weight_total, self.inputs.weights, shapes, likes), shapes))

    def totals(self) -> list[Totals]:
        """The results of an `fn` that returns `Totals`, added."""
        return [Totals(value, *extent) for value, extent in zip(self.sums([]), self.extents(), strict=True)]

    def sums(self, factors: list[Array]) -> list[Array]:
        """The sum of each of the `Totals` and, if there are `factors`, then Σ factor × sum.

        Under differentiation each tile's gradient is formed as soon as its value is, so nothing is stored for
        a backward pass and nothing is computed twice. `jit` drops the gradients of the sums that are not used.
        """
        factors = [varying(x, self.axes) for x in factors]
        leaves, structure = jax.tree.flatten((factors, self.inputs))
        first_by_row = len(leaves) - len(jax.tree.leaves((self.inputs.rows, self.inputs.weights)))
        dtypes = [result.sum.dtype for result in self.results]
        dtypes += [jnp.result_type(*dtypes, *factors)] if factors else []

        def added(both: tuple[dict, dict], new: dict[int, Array], add: Callable) -> tuple[dict, dict]:
            so_far, lost = both[0], dict(both[1])
            for k in new:
                if k in lost:
                    new[k], lost[k] = compensated_add(so_far[k], lost[k], widened(new[k]))
                else:
                    new[k] = so_far[k] + widened(new[k]) if k < first_by_row else add(so_far[k], new[k])
            return new, lost

        def sums_and_gradients(leaves: tuple, moving: list[int]) -> tuple[list[Array], list[dict[int, Array]]]:
            factors, inputs = jax.tree.unflatten(structure, leaves)

            def step(carry: list[tuple], tile: _Inputs, i: Array, add: Callable) -> tuple[list[tuple], list[Array]]:
                flat = jax.tree.leaves((factors, tile))

                def of(chosen: dict[int, Array]) -> list[Array]:
                    factors, tile = jax.tree.unflatten(structure, [chosen.get(k, x) for k, x in enumerate(flat)])
                    sums = [result.sum for result in self._on_tile(tile, i)]
                    return [*sums, dot(factors, sums)] if factors else sums

                values, back = jax.vjp(of, {k: flat[k] for k in moving})
                picks = [[jnp.full_like(x, j == k) for j, x in enumerate(values)] for k in range(len(values))]
                return [added(both, back(pick)[0], add) for both, pick in zip(carry, picks, strict=True)], values

            zeros = {k: jnp.zeros_like(widened(leaves[k]) if k < first_by_row else leaves[k]) for k in moving}
            lost = {k: zero for k, zero in zeros.items() if k < first_by_row and self.compensates}
            carry, values = self._scan(inputs, step, [(zeros, lost)] * len(dtypes), dtypes)
            return values, [gradients for gradients, _ in carry]

        @jax.custom_jvp
        def whole_sums(*leaves: Array) -> list[Array]:
            return sums_and_gradients(leaves, [])[0]

        def rule(leaves: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
            leaves = tuple(map(jnp.asarray, leaves))  # A scalar parameter may arrive as a Python number.
            moving = [k for k, t in enumerate(tangents) if is_floating(leaves[k]) and not isinstance(t, SymbolicZero)]
            values, gradients = sums_and_gradients(leaves, moving)
            weights = jax.tree.unflatten(structure, leaves)[1].weights
            is_masked = bool(jax.tree.leaves(weights))

            def change(value: Array, gradient: dict[int, Array], weights: AnyArray | None) -> Array:
                total = jnp.zeros_like(value)
                for k in moving:
                    tangent = tangents[k]
                    if k >= first_by_row and is_masked:  # Padding's tangent may be NaN.
                        live = True if weights is None else leading(live_rows(weights), tangent.ndim)
                        tangent = kept(live & jnp.isfinite(leaves[k]), tangent, 0)
                    total += (widened(gradient[k]) * widened(tangent)).sum().astype(value.dtype)
                return total

            return values, list(map(change, values, gradients, [*weights, live_in_any(weights)]))

        whole_sums.defjvp(rule, symbolic_zeros=True)
        # Inside shard_map, the gradient of a closed-over value comes back summed over devices. It is not that of
        # this device's sum, so such a case is left to autodiff.
        is_local = len({varying_axes(x) for x in leaves if is_floating(x) and not is_concrete(x)}) <= 1
        return whole_sums(*leaves) if is_local else sums_and_gradients(tuple(leaves), [])[0]
