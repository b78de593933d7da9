"""Guess which input the penalised leaf multiplies. Whoever uses the guess checks its results on the whole problem."""

from typing import Any, NamedTuple

import jax

from jaxobj.inputs.arrays import is_array
from jaxobj.inputs.conversion import is_sparse
from jaxobj.inputs.trees import Others, partition
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.penalties.kinds import L1, L2
from jaxobj.sharding import is_sharded
from jaxobj.training.solver.posed import Posed


class Layer(NamedTuple):
    """Row i of the leaf may multiply column i of `inputs`."""

    leaf: int
    inputs: Any
    others: Others  # the rest of the model's inputs

    def narrowed(self, posed: Posed, count: int, dtype: Any) -> tuple[tuple, Others, jax.ShapeDtypeStruct]:
        """The arguments with which `Posed.traced` gives a program of that many columns."""
        like, old = list(posed.like), posed.like[self.leaf]
        like[self.leaf] = jax.ShapeDtypeStruct((count, *old.shape[1:]), old.dtype)
        return tuple(like), self.others, jax.ShapeDtypeStruct((*self.inputs.shape[:-1], count), dtype)


def penalised_leaves(posed: Posed) -> set[int]:
    return {i for places in posed.penalty.only(L1, L2).places for i in places}


def first_layer(posed: Posed) -> Layer | None:
    leaves = penalised_leaves(posed)
    if len(leaves) != 1 or not isinstance(posed.objective.data, ModelLoss) or posed.objective.penalty.functions:
        return None
    if any(kind.center is not None for kind in posed.penalty.kinds):
        return None
    (leaf,) = leaves

    def fits(x: Any) -> bool:
        if not (is_array(x) or is_sparse(x)) or x.ndim < 2 or x.shape[-1:] != posed.like[leaf].shape[:1]:
            return False
        return (x.ndim, x.n_dense) == (2, 0) if is_sparse(x) else not any(is_sharded(x, k) for k in range(x.ndim))

    found, others = partition(posed.cleaned.inputs, fits, is_sparse)
    return Layer(leaf, found[0], others) if len(found) == 1 else None
