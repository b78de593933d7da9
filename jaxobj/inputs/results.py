"""Results that can gain fields, while what was stored without them still opens."""

from typing import Any, TypeVar

import jax

_Result = TypeVar("_Result", bound=type)


def extensible(result: _Result) -> _Result:
    """Leave a named tuple's optional fields out of its tree while they are None, as in checkpoints that lack them."""

    def flatten(x: Any) -> tuple[list, tuple[str, ...]]:
        names = tuple(k for k, value in x._asdict().items() if value is not None or k not in x._field_defaults)
        return [(jax.tree_util.GetAttrKey(k), getattr(x, k)) for k in names], names

    jax.tree_util.register_pytree_with_keys(result, flatten, lambda ks, xs: result(**dict(zip(ks, xs, strict=True))))
    return result
