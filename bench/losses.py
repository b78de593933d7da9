"""Jitted value and gradient of each loss's mean, on a million entries and more, with checks on."""

import functools
import importlib.util
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxobj as jo
from bench import peers
from bench.timing import OURS, Contender, Row, jitted, race


def load_torch():
    """PyTorch and the device that matches JAX's, or None."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    return (torch, device) if device == "cpu" or (device and torch.cuda.is_available()) else None


def torch_contender(fn, prediction, target) -> Contender:
    """The value and gradient of `fn(torch, prediction, target)`."""
    torch, device = load_torch()

    def tensor(x):
        if x.dtype == jnp.bfloat16:
            return tensor(np.asarray(x, np.float32)).bfloat16()
        return torch.tensor(np.asarray(x, np.int64 if x.dtype == np.int32 else x.dtype), device=device)

    prediction, target = jax.tree.map(lambda x: tensor(x).requires_grad_(), prediction), tensor(target)

    def run():
        value = fn(torch, prediction, target)
        results = [value.detach(), *torch.autograd.grad(value, jax.tree.leaves(prediction))]
        results[0].item()  # Waits for an accelerator.
        return results

    return Contender(run, to_host=lambda x: x.float().cpu())


def _floor(prediction, target):
    """Reads the inputs and writes something of the gradient's size, once."""
    target = functools.reduce(jnp.add, jax.tree.leaves(target))
    return jax.tree.map(lambda x: x + (target if target.shape == x.shape else 1), prediction)


def case(suite: str, name: str, shape: tuple[int, ...], with_torch: bool = True) -> Row:
    entry = peers.ALL[name]
    args = jax.device_put(entry.data(np.random.default_rng(0), shape))
    contenders = {OURS: jitted(jax.value_and_grad(functools.partial(jo.reduce_loss, entry.ours)), *args)}
    for rival, loss in peers.rivals(name).items():
        contenders[rival] = jitted(jax.value_and_grad(lambda p, y, loss=loss: loss(p, y).mean()), *args)
    contenders["floor"] = jitted(_floor, *args, checked=False)
    if with_torch and entry.torch and load_torch():
        contenders["torch"] = torch_contender(entry.torch, *args)
    return race(suite, f"{name} {shape}", contenders)


def _suite(suite: str, entries: dict[str, peers.Entry], full: bool) -> Iterator[Row]:
    flat = [(2_000_000,)] + [(1_048_576,), (30_011, 100), (10_000_000,)] * full
    classes = [(4096, 1000), (131_072, 10)] + [(600_000, 2), (40_000, 64), (96, 100_000)] * full
    for name, entry in entries.items():
        yield from (case(suite, name, shape) for shape in (classes if entry.has_classes else flat))


def core(full: bool) -> Iterator[Row]:
    return _suite("core", peers.CORE, full)


def likelihoods(full: bool) -> Iterator[Row]:
    return _suite("likelihoods", peers.LIKELIHOODS, full)


def others(full: bool) -> Iterator[Row]:
    return _suite("others", peers.OTHERS, full)
