"""Call anyone's loss safely: in enough precision, with its shapes checked and masked entries kept out."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_array, is_floating, on_host_if_concrete, to_device_if_eager, widened, working_dtype
from jaxobj.inputs.conversion import as_arrays
from jaxobj.inputs.names import function_name
from jaxobj.inputs.types import AnyArray, ArrayTree, Loss, Numeric, PyTree
from jaxobj.losses.ordinal import ordinal_nll
from jaxobj.reduction.masking import masked_call
from jaxobj.reduction.weighting import is_live, lined_up, lines_up


def loss_entries(loss: Loss, prediction: PyTree, target: PyTree, weights: AnyArray | None) -> Array:
    """The unweighted values of the loss. Those of weight 0 are arbitrary."""
    prediction, target = as_arrays("prediction", prediction), as_arrays("target", target)
    dtype = working_dtype(*jax.tree.leaves((prediction, target)))
    is_alone = is_array(prediction)  # Then it is a number even if its dtype is an integer's.
    prediction = jax.tree.map(lambda x: _cast(x, dtype if is_alone else _wide(x, dtype)), prediction)
    target = jax.tree.map(lambda x: _converted(x, _wide(x, dtype)), target)
    shapes = [np.shape(x) for x in jax.tree.leaves((target, prediction))]
    _refuse_spare_axis(loss, prediction, target)
    if weights is None:
        values = loss(prediction, target)
    else:
        rows = next((shape for shape in shapes if lines_up(weights, shape)), max(shapes, key=len))
        values = masked_call(loss, prediction, target, is_live(lined_up(weights, rows)))
    _require_one_per_example(loss, values, prediction, target)
    return values


def _wide(x: Numeric, dtype: Any) -> Any:
    """The working precision for floats. Integers stay integers, of at least 32 bits."""
    return dtype if is_floating(x) or type(x) is float else jnp.result_type(widened(x))


def _cast(x: Numeric, dtype: Any) -> Array:
    return x if isinstance(x, Array) and x.dtype == dtype and not jax.typeof(x).weak_type else jnp.asarray(x, dtype)


def _converted(x: Numeric, dtype: Any) -> Numeric:
    if not is_array(x) or x.dtype != dtype:
        x = on_host_if_concrete(x)[1].astype(dtype)
    return to_device_if_eager(x)


def _described(prediction: ArrayTree, target: ArrayTree) -> str:
    return "The prediction has shape {} and the target {}".format(*jax.tree.map(np.shape, (prediction, target)))


def _refuse_spare_axis(loss: Loss, prediction: ArrayTree, target: ArrayTree) -> None:
    if not (is_array(prediction) and is_array(target)) or prediction.shape == target.shape:
        return
    if loss is ordinal_nll:  # Two classes have one logit, and it checks its own shapes.
        return
    squeezed = [[n for n in x.shape if n != 1] for x in (prediction, target)]
    if squeezed[0] == squeezed[1] and prediction.ndim and target.ndim:
        jax.eval_shape(lambda *xs: loss(*xs), prediction, target)  # The loss's own complaint says more.
        raise ValueError(
            f"{_described(prediction, target)}, which would broadcast by accident. "
            "Drop the spare axis with squeeze(-1)."
        )


def _is_one_example(loss: Loss, prediction: ArrayTree, target: ArrayTree) -> bool:
    """Whether a scalar loss is that of a single row, as under `vmap`: two such rows then give two values."""
    two = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), (prediction, target))
    if any(x.ndim > 2 for x in jax.tree.leaves(two)):
        return False
    try:
        return jax.eval_shape(lambda *xs: loss(*xs), *two).shape == (2,)
    except (TypeError, ValueError):
        return False


def _require_one_per_example(loss: Loss, values: Array, prediction: ArrayTree, target: ArrayTree) -> None:
    if not is_array(values):
        raise TypeError(f"The loss must return one array, but returned a {type(values).__name__}.")
    shapes = [x.shape for x in jax.tree.leaves((prediction, target))]
    labels = [x.shape for x in jax.tree.leaves(target)] or shapes
    is_batch = any(labels) or any(len(shape) > 1 for shape in shapes)
    if not values.ndim and is_batch and not _is_one_example(loss, prediction, target):
        raise ValueError(
            f"{_described(prediction, target)}, but {function_name(loss)} returned a scalar. A loss or a metric "
            "must return one value per example, so drop its mean or sum. For a whole-batch objective, use "
            "jo.penalized(fn, penalty)."
        )
    is_stretched = values.shape[:1] > (1,) and all(shape[:1] == (1,) for shape in labels)
    if is_stretched or all(values.shape != shape[: values.ndim] for shape in shapes):
        raise ValueError(
            f"{_described(prediction, target)}, but the loss has shape {values.shape}: they broadcast by "
            "accident. Give them the same leading axes, with squeeze or jnp.broadcast_to."
        )
