import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxobj as jo
from tests.compare import QUICK, assert_close, assert_lowers_for_accelerators
from tests.scale.meshes import assert_gathers_nothing_large, each_axis_type, mesh_of, sharded

rng = np.random.default_rng(0)
B, T, H, V = 4, 151, 6, 8212  # Three tiles, the last of them short.
HEAD = jo.LinearHead(*(rng.normal(size=shape).astype(np.float32) / 2 for shape in [(B, T, H), (H, V), (V,)]))
LABELS, MASK, WEIGHT = (
    rng.integers(V, size=(B, T), dtype=np.int32),
    rng.random((B, T)) < 0.6,
    rng.random(B, np.float32),
)
PADDED = HEAD._replace(hidden=np.where(MASK[..., None], HEAD.hidden, np.nan)), np.where(MASK, LABELS, -100)
OPTAX = optax.softmax_cross_entropy_with_integer_labels


def whole(head):
    return head.hidden @ head.kernel + (0 if head.bias is None else head.bias[None, None])


def by_hand(head, loss=OPTAX, labels=LABELS, weight=MASK):
    return (loss(whole(head), labels) * weight).sum() / weight.sum()


def tiled(head, labels, mask, loss=jo.cross_entropy, **options):
    return jo.reduce_loss(loss, head, labels, mask=mask, **options)


@pytest.mark.parametrize(
    "loss",
    [jo.cross_entropy, partial(jo.cross_entropy, label_smoothing=0.1, z_loss=1e-3), jo.multiclass_hinge, OPTAX],
    ids=["plain", "smoothed", "hinge", "foreign"],
)
def test_equals_the_materialised_result(loss):
    found = jax.jit(jax.value_and_grad(partial(tiled, loss=loss)))(*PADDED, MASK, weight=WEIGHT)
    assert_close(found, jax.value_and_grad(by_hand)(HEAD, loss, weight=MASK * WEIGHT[:, None]))


@pytest.mark.parametrize("loss", [jo.multilabel_cross_entropy, jo.binary_cross_entropy, jo.hinge])
def test_multi_label_losses(loss):
    labels = np.random.default_rng(0).random((B, T, V)) < 0.1
    mask = MASK if loss is jo.multilabel_cross_entropy else MASK[..., None] & (np.arange(V) % 3 > 0)
    found = jax.jit(jax.value_and_grad(partial(tiled, loss=loss)))(PADDED[0], labels, mask)
    assert_close(found, jax.value_and_grad(by_hand)(HEAD, loss, labels, mask))


def test_eagerly_without_mask_or_bias_and_in_each_reduction():
    head = HEAD._replace(bias=None)
    values = OPTAX(whole(head), LABELS)
    assert_close(tiled(head, LABELS, None), values.mean())
    assert_close(tiled(head, LABELS, MASK, reduction="sum"), (values * MASK).sum())
    assert_close(tiled(head, LABELS, MASK, reduction="none"), values * MASK)
    found = jax.grad(lambda head: tiled(head, PADDED[1], MASK, reduction="none").sum() / MASK.sum())(PADDED[0])
    assert_close(found, jax.grad(by_hand)(HEAD))
    assert not any(x.any() for x in jax.tree.leaves(jax.jit(jax.value_and_grad(tiled))(*PADDED, MASK & False)))


def test_tied_embeddings_a_closed_over_value_and_chunks():
    def value(params, predict, size=None):
        def model(params, tokens):
            return predict(jo.LinearHead(params["table"][tokens], params["table"].T))

        objective = jo.objective(model, lambda z, y: jo.cross_entropy(z / params["temperature"], y))
        return (jo.chunked(objective, size) if size else objective)(params, jo.Batch(LABELS[::-1], PADDED[1], MASK))

    params, both = (
        {"table": HEAD.kernel.T, "temperature": 1.5},
        jax.jit(jax.value_and_grad(value), static_argnums=(1, 2)),
    )
    for size in None, 3:
        assert_close(both(params, lambda head: head, size), both(params, whole))


def test_an_option_per_token_is_never_misaligned():
    head, smoothing = HEAD._replace(hidden=HEAD.hidden[0]), np.linspace(0, 1, T)
    loss = partial(jo.cross_entropy, label_smoothing=smoothing)
    assert_close(tiled(head, LABELS[0], MASK[0], loss), tiled(head.logits(), LABELS[0], MASK[0], loss))
    # As many positions as a tile has tokens, which a mask would put in another order.
    head, labels = HEAD._replace(hidden=np.resize(HEAD.hidden, (2, 256, H))), np.resize(LABELS, (2, 256))
    smoothing, mask = np.linspace(0, 1, 256), np.resize(MASK, (2, 256))
    for loss in (
        partial(jo.cross_entropy, label_smoothing=smoothing),
        lambda z, y: OPTAX(z, y) * jnp.broadcast_to(smoothing, y.shape),
    ):
        with pytest.raises(ValueError, match="part of the target"):
            tiled(head, labels, mask, loss)
    found = tiled(
        head, (labels, smoothing + 0 * labels), mask, lambda z, y: jo.cross_entropy(z, y[0], label_smoothing=y[1])
    )
    assert_close(found, tiled(head.logits(), labels, mask, partial(jo.cross_entropy, label_smoothing=smoothing)))


def test_vmap_forward_mode_and_hessians():
    def derivatives(f, head):
        def scaled(scales):
            return f(jo.LinearHead(*(x * s for x, s in zip(head, scales, strict=True))))

        twice = jax.grad(lambda s: jax.grad(scaled)(s)[0])(jnp.ones(3))
        return (
            jax.jvp(f, (head,), (head,)),
            jax.hessian(scaled)(jnp.ones(3)),
            twice,
            jax.vmap(jax.grad(scaled))(jnp.eye(3)[:2] + 1),
        )

    small, labels = jo.LinearHead(HEAD.hidden[:2], *HEAD[1:]), LABELS[:2]
    found = jax.jit(partial(derivatives, lambda head: tiled(head, labels, MASK[:2])))(small)
    assert_close(found, jax.jit(partial(derivatives, partial(by_hand, labels=labels, weight=MASK[:2])))(small), 3e-5)
    masks = np.stack([MASK, ~MASK])
    assert_close(
        jax.jit(jax.vmap(tiled, (None, None, 0)))(HEAD, LABELS, masks),
        np.array([by_hand(HEAD, weight=m) for m in masks]),
    )


def test_bfloat16_operands_accumulate_in_float32():
    head = jax.tree.map(lambda x: x.astype(jnp.bfloat16), HEAD)
    value, gradient = jax.jit(jax.value_and_grad(tiled))(head, LABELS, MASK)
    expected = jax.value_and_grad(by_hand)(jax.tree.map(np.float32, head))
    assert_close(value, expected[0])
    assert_close(gradient, expected[1], 1e-2)
    assert {g.dtype for g in gradient} == {np.dtype(jnp.bfloat16)}


def test_masked_tokens_cost_no_tiles():
    tiles = []

    def counting(logits, labels):
        jax.debug.callback(lambda: tiles.append(1))
        return jo.cross_entropy(logits, labels)

    for mask, count in (MASK | True, 3), (np.arange(B * T).reshape(B, T) % 3 == 0, 1):
        tiles.clear()
        jax.block_until_ready(jax.jit(jax.grad(partial(tiled, loss=counting)))(HEAD, LABELS, mask))
        jax.effects_barrier()
        assert len(tiles) == count


def shapes(tokens, hidden, classes, dtype=np.float32):
    head = jo.LinearHead(jax.ShapeDtypeStruct((tokens, hidden), dtype), jax.ShapeDtypeStruct((hidden, classes), dtype))
    return head, jax.ShapeDtypeStruct((tokens,), np.int32), jax.ShapeDtypeStruct((tokens,), bool)


def test_memory_is_flat_in_the_tokens():
    few, many = (
        jax.jit(jax.value_and_grad(tiled)).lower(*shapes(n, 128, 32768)).compile().memory_analysis().temp_size_in_bytes
        for n in (4096, 40960)
    )
    assert many < 1.02 * few and few < 4096 * 32768 * 4 / 4


def test_the_large_bfloat16_case_lowers_with_three_narrow_products():
    args = shapes(16384, 4096, 128256, jnp.bfloat16)
    assert_lowers_for_accelerators(jax.value_and_grad(tiled), *args)
    text = jax.export.export(jax.jit(jax.value_and_grad(tiled)), platforms=["cuda"])(*args).mlir_module()
    products = re.findall(r"dot_general.*: \(tensor<\w+x(\w+)>, tensor<\w+x(\w+)>\)", text)
    assert products == [("bf16", "bf16")] * 3


@each_axis_type
@pytest.mark.parametrize("axis", ["tokens", "vocabulary"])
def test_sharded(axis_type, axis):
    rows = P("d") if axis == "tokens" else P()
    specs = jo.LinearHead(rows, P(), P()) if axis == "tokens" else jo.LinearHead(rows, P(None, "d"), P("d"))
    with jax.set_mesh(mesh_of(axis_type)):
        args = jo.LinearHead(*map(sharded, PADDED[0], specs)), sharded(PADDED[1], rows), sharded(MASK, rows)
        compiled = jax.jit(jax.value_and_grad(tiled)).lower(*args).compile()
        found = compiled(*args)
    assert_close(found, jax.value_and_grad(by_hand)(HEAD))
    assert_gathers_nothing_large(compiled, H * V if axis == "tokens" else 256 * H)
    assert axis != "tokens" or "all-gather" not in compiled.as_text()


@each_axis_type
@pytest.mark.parametrize("size", [None, 4])
def test_second_derivatives_on_sharded_tokens(axis_type, size):
    objective = jo.objective(lambda s, x: jo.LinearHead(x, s * HEAD.kernel, HEAD.bias), jo.cross_entropy)
    twice = jax.grad(jax.grad(jo.chunked(objective, size) if size else objective))
    with jax.set_mesh(mesh_of(axis_type)):
        found = jax.jit(twice, compiler_options=QUICK)(
            1.0, sharded(jo.Batch(PADDED[0].hidden, PADDED[1], MASK), P("d"))
        )
    assert_close(found, jax.grad(jax.grad(lambda s: by_hand(HEAD._replace(kernel=s * HEAD.kernel))))(1.0), 1e-4)


@pytest.mark.parametrize("closes_over", [False, True])
def test_inside_shard_map(closes_over):
    mask = MASK & (np.arange(B) != 2)[:, None]

    def step(layer, batch):
        def value(layer):
            loss = (
                (lambda z, y: jo.cross_entropy(z + layer[1].reshape((1,) * (z.ndim - 1) + (V,)), y))
                if closes_over
                else jo.cross_entropy
            )
            return jo.objective(
                lambda p, x: jo.LinearHead(x, p[0], None if closes_over else p[1]), loss, axis_name="d"
            )(layer, batch)

        return jax.lax.pmean(jax.value_and_grad(value)(layer), "d")

    with jax.set_mesh(mesh_of(AxisType.Auto)):
        mapped = jax.shard_map(step, in_specs=(P(), P("d")), out_specs=P())
        found = jax.jit(mapped)(HEAD[1:], jo.Batch(HEAD.hidden, LABELS, mask))
    value, gradient = jax.value_and_grad(by_hand)(HEAD, weight=mask)
    assert_close(found, (value, gradient[1:]))


def test_misuse_raises():
    for call, error, message in [
        (lambda: jo.cross_entropy(HEAD, LABELS), TypeError, "reduce_loss"),
        (lambda: tiled(HEAD._replace(kernel=HEAD.kernel.T), LABELS, None), ValueError, "embedding.T"),
        (lambda: tiled(HEAD._replace(bias=np.ones(1)), LABELS, None), ValueError, "per class"),
        (lambda: tiled(*PADDED, None), ValueError, "mask="),
        (lambda: tiled(HEAD, LABELS, None, lambda z, y: OPTAX(z, y).sum(1)), ValueError, "token axes"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("tile", [7, 604])
def test_a_given_tile_bounds_the_logits_and_changes_nothing(tile):
    head = PADDED[0]._replace(tile=tile)
    step = jax.jit(jax.value_and_grad(tiled))
    assert_close(step(head, PADDED[1], MASK), jax.value_and_grad(by_hand)(HEAD))
    rows = set(re.findall(rf"tensor<(\d+)x{V}xf32>", step.lower(head, PADDED[1], MASK).as_text()))
    assert rows - {"1", str(H)} == {str(tile)}
    objective = jo.objective(lambda p, x: jo.LinearHead(x, *p, tile=tile), jo.cross_entropy)
    assert_close(jo.chunked(objective, 2)(HEAD[1:3], jo.Batch(head.hidden, PADDED[1], MASK)), by_hand(HEAD))
    with pytest.raises(ValueError, match="tile must be a whole number"):
        tiled(head._replace(tile=0), LABELS, MASK)
