"""The JAX providers of `models`: each MLP with native activations and with elukit's."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax import Array

import elukit.jax as ej

from ..harness.cases import generate_normal
from ..harness.framework import Framework
from ..harness.results import Row
from ..harness.timing import Call
from .model_specs import DEEP_WIDTHS, RSL_RL_WIDTHS, SMALL_POLICY_WIDTHS, ModelProvider

#: The weights, and each provider's function of (weights, x).
Network = tuple[list[Array], dict[str, Callable[..., Any]]]


def create_providers(framework: Framework, row: Row, x: Array) -> dict[str, ModelProvider]:
    is_flax = row["model"] == "flax-mlp"
    weights, functions = _create_flax_mlp(x) if is_flax else _create_mlp(framework, row)

    def create_provider(forward: Callable[..., Any]) -> ModelProvider:
        infer = framework.create_call(forward, [weights, x], None)
        train = framework.create_sgd_step(lambda *args: ((forward(*args) - 1) ** 2).mean(), 1e-3)
        step = Call(train, (weights, x)) if row["step"] == "training" else infer
        return ModelProvider(step, lambda: infer()[0])

    return {name: create_provider(forward) for name, forward in functions.items()}


def _create_mlp(framework: Framework, row: Row) -> Network:
    widths = RSL_RL_WIDTHS if row["model"] == "jax-mlp" else SMALL_POLICY_WIDTHS
    weights = [
        framework.from_numpy(generate_normal(shape, seed) / np.sqrt(fan_in), row["dtype"])
        for seed, (fan_in, fan_out) in enumerate(pairwise(widths), 1)
        for shape in ((fan_in, fan_out), (fan_out,))
    ]

    def run_mlp(activate: Callable[..., Any], weights: list[Array], x: Array) -> Array:
        for i in range(0, len(weights) - 2, 2):
            x = activate(x @ weights[i], bias=weights[i + 1])
        return x @ weights[-2] + weights[-1]

    baseline = partial(run_mlp, lambda x, bias: jax.nn.elu(x + bias))
    return weights, {"stock": baseline, "elukit": partial(run_mlp, ej.elu)}


def _create_flax_mlp(x: Array) -> Network:
    from flax import linen as nn

    from elukit.jax.linen import MLP

    class BaselineMLP(nn.Module):
        @nn.compact
        def __call__(self, y: Any) -> Any:
            for width in DEEP_WIDTHS[1:-1]:
                y = nn.elu(nn.Dense(width, param_dtype=x.dtype)(y))
            return nn.Dense(DEEP_WIDTHS[-1], param_dtype=x.dtype)(y)

    weights, tree = jax.tree.flatten(BaselineMLP().init(jax.random.key(0), x[:1]))

    def run_model(model: nn.Module, weights: list[Array], x: Array) -> Any:
        return model.apply(jax.tree.unflatten(tree, weights), x)

    models = {"stock": BaselineMLP(), "elukit": MLP(DEEP_WIDTHS[1:], param_dtype=x.dtype)}
    return weights, {name: partial(run_model, model) for name, model in models.items()}
