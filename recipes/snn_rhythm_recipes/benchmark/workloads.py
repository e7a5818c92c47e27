"""What is timed: a function that does a case's work on so many steps."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm_recipes.benchmark.cases import JAX, ONNX, OURS, Case
from snn_rhythm_recipes.benchmark.networks import BETA, THRESHOLD, build, example

Work = Callable[[int], None]


def workload(case: Case, contender: str, device: str) -> Work:
    x, labels = example(case).to(device), torch.randint(case.widths[-1], (case.batch,), device=device)
    if contender == JAX:
        return _training_in_jax(case, x.cpu().numpy(), labels.cpu().numpy(), device)
    if contender == ONNX:
        return _stream_in_onnx(build(case, contender), x.cpu())
    model = build(case, contender).to(device)
    if case.is_stream:
        return _stream(model, x, contender)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)

    def train(steps: int) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x if case.model and steps == case.steps else x[:steps]), labels).backward()
        optimizer.step()

    return train


def _stream(model: Any, x: Tensor, contender: str) -> Work:
    state = None if contender == OURS else [(neuron.reset_mem(),) for neuron in model.neurons]
    advance, frames = (model.stream, x.split(1)) if contender == OURS else (model.step, x.unbind(0))

    @torch.no_grad()
    def go_on(steps: int) -> None:
        nonlocal state
        for frame in frames[:steps]:
            _, state = advance(frame, state)

    return go_on


def _stream_in_onnx(net: sr.Sequential, x: Tensor) -> Work:
    from snn_rhythm_recipes.training.exporting import Runtime, to_onnx

    runtime = Runtime(to_onnx(sr.Step(net.eval()), x[0]))
    frames = x.numpy()
    return lambda steps: runtime.run(frames[:steps]).clear()


def _training_in_jax(case: Case, x: np.ndarray, labels: np.ndarray, device: str) -> Work:
    """snnTorch's `Leaky` and its arctangent surrogate, in a jitted scan."""
    import jax
    from jax import numpy as jnp
    from jax.example_libraries.optimizers import adam

    jax.config.update("jax_default_device", jax.devices(device)[0])
    fire = jax.custom_jvp(lambda excess: (excess > 0).astype(jnp.float32))
    fire.defjvps(lambda tangent, _, excess: tangent / (1 + (jnp.pi * excess) ** 2))

    def loss(weights: list[Any], x: Any) -> Any:
        def step(mems: list[Any], z: Any) -> tuple[list[Any], Any]:
            after = []
            for (weight, bias), mem in zip(weights, mems, strict=False):
                after.append(BETA * mem + z @ weight + bias - THRESHOLD * (mem > THRESHOLD))
                z = fire(after[-1] - THRESHOLD)
            return after, z @ weights[-1][0] + weights[-1][1]

        logits = jax.lax.scan(step, [jnp.zeros((case.batch, size)) for size in case.widths[1:-1]], x)[1].mean(0)
        return -jax.nn.log_softmax(logits)[jnp.arange(case.batch), labels].mean()

    begin, update, weights_of = adam(1e-4)
    layers = [torch.nn.Linear(*shape).requires_grad_(False) for shape in pairwise(case.widths)]
    state, given = begin([(layer.weight.T.numpy(), layer.bias.numpy()) for layer in layers]), jnp.asarray(x)
    improved = jax.jit(lambda state, x: update(0, jax.grad(loss)(weights_of(state), x), state))

    def train(steps: int) -> None:
        nonlocal state
        state = jax.block_until_ready(improved(state, given[:steps]))

    return train
