"""Trace a function into a value: its operations, and apart from them the arrays that it reads."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax

from jaxobj.inputs.arrays import is_array
from jaxobj.inputs.conversion import any_array
from jaxobj.inputs.trees import partition
from jaxobj.inputs.types import PyTree

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """The operations of a program. Two are equal only if they compute the same from the same arguments."""

    jaxpr: "Jaxpr"
    result: Any  # a tree of shapes and dtypes

    @functools.cached_property
    def _key(self) -> Hashable:
        from jaxobj.tracing.jaxprs import identity

        return identity(self.jaxpr), jax.tree.structure(self.result)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function, which runs none of the user's Python again. Its leaves are the arrays that it reads.

    Unlike `jax.closure_convert` it takes out integer arrays too, which a derivative rule may not close over.
    """

    closed: list[Any]
    code: Code = jax.tree.static()

    def __call__(self, *args: PyTree) -> Any:
        results = jax.core.eval_jaxpr(self.code.jaxpr, [], *self.closed, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.code.result), results)

    def takes(self, first: PyTree) -> bool:
        """Whether its first argument was traced with these types."""
        pairs = zip(self.code.jaxpr.invars[len(self.closed) :], jax.tree.leaves(first), strict=False)
        return all(variable.aval == jax.typeof(x) for variable, x in pairs)

    def with_full_precision(self) -> "Program":
        """With every digit of the operands in its products, which accelerators would round."""
        from jaxobj.tracing.jaxprs import with_full_precision

        return Program(self.closed, Code(with_full_precision(self.code.jaxpr), self.code.result))


def trace(fn: Callable[..., PyTree], *args: PyTree, fixed: tuple = ()) -> Program:
    """`fn(*fixed, *args)` as a program of arguments with the types of `args`. `fixed` may hold more than arrays."""
    from jaxobj.tracing.jaxprs import without_constants  # Imported here to keep `import jaxobj` quick.

    arrays, others = partition(fixed, is_array)
    arrays = [any_array("An array among the arguments", x) for x in arrays]
    traced, result = jax.make_jaxpr(lambda xs, *ys: fn(*others.combine(xs), *ys), return_shape=True)(arrays, *args)
    jaxpr, constants = without_constants(traced)
    return Program(constants + arrays, Code(jaxpr, result))
