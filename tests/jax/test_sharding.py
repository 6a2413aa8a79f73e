"""The JAX functions on four host devices.

The device count is fixed when JAX starts, so the tests run this file once as a script. It prints,
for each case, the largest difference from one device and the collectives in the compiled program.
"""

import json
import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

import elukit.jax as ej  # noqa: E402

#: The parameters with one value a channel, and the scalar ones.
PARAMETERS = {
    "elu": (["alpha"], []),
    "selu": (["alpha"], ["scale"]),
    "celu": ([], ["alpha"]),
    "pelu": (["a", "b"], []),
    "prelu": (["weight"], []),
    "leaky_relu": ([], []),
    "elu_plus_one": ([], []),
}
NAMES = [*PARAMETERS, "alpha_dropout"]
MODES = ["auto", "explicit", "shard_map"]
LAYOUTS = {"row": P("devices", None), "channel": P(None, "devices")}
COLLECTIVES = r"all-gather|all-to-all|all-reduce|collective-permute|reduce-scatter"


@pytest.fixture(scope="module")
def report():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
def test_sharded_results_equal_those_of_one_device(report, mode, layout, name):
    case = report[f"{mode} {layout}"]
    assert case["difference"][name] < 1e-6
    assert case["keeps sharding"][name]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
def test_only_parameter_gradients_cross_devices(report, mode, layout):
    assert report[f"{mode} {layout}"]["collectives"] == ["all-reduce"]


def make_arguments():
    rng = np.random.default_rng(0)
    arguments = {"alpha_dropout": {"x": rng.normal(size=(16, 8))}}
    for name, (channel_params, scalars) in PARAMETERS.items():
        arguments[name] = {
            "x": rng.normal(size=(16, 8)),
            "residual": rng.normal(size=(16, 8)),
            **{key: rng.uniform(0.5, 2, 8) for key in ["bias", *channel_params]},
            **{key: rng.uniform(0.5, 2) for key in scalars},
        }
    return jax.tree.map(np.float32, arguments)


def apply_activations(arguments):
    return {name: getattr(ej, name)(**arguments[name]) for name in PARAMETERS}


def compute_values_and_gradients(apply, apply_dropout, arguments):
    """Return each function's value, and its gradient for every argument."""

    def compute_loss(arguments):
        values = {
            **apply(arguments),
            "alpha_dropout": apply_dropout(arguments["alpha_dropout"]["x"]),
        }
        return sum((y * y).sum() for y in values.values()), values

    gradients, values = jax.grad(compute_loss, has_aux=True)(arguments)
    return {name: {"value": values[name], **gradients[name]} for name in values}


def apply_dropout(x):
    first, second = jax.random.split(jax.random.key(0))
    return ej.alpha_dropout(second, ej.alpha_dropout(first, x, 0.25), 0.25, broadcast_dims=[0])


def apply_dropout_by_shard(x, axis):
    """Do on one device what shard_map does: give every shard the same key."""
    return jax.numpy.concat(
        [apply_dropout(shard) for shard in jax.numpy.split(x, 4, axis)], axis=axis
    )


def run_case(mode, layout, arguments, expected):
    axis_type = AxisType.Auto if mode == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(axis_type,))
    specs = jax.tree.map(lambda array: P(*layout[2 - array.ndim :]), arguments)
    sharded = jax.device_put(arguments, jax.tree.map(partial(NamedSharding, mesh), specs))
    apply, dropout_function = apply_activations, apply_dropout
    if mode == "shard_map":
        apply = jax.shard_map(apply_activations, in_specs=(specs,), out_specs=layout)
        dropout_function = jax.shard_map(apply_dropout, in_specs=layout, out_specs=layout)
        by_shard = partial(apply_dropout_by_shard, axis=list(layout).index("devices"))
        expected = {
            **expected,
            **jax.jit(partial(compute_values_and_gradients, lambda _: {}, by_shard))(arguments),
        }
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(partial(compute_values_and_gradients, apply, dropout_function))
            .lower(sharded)
            .compile()
        )
        results = compiled(sharded)

    def compute_difference(result, exact):
        return float(np.abs(np.asarray(result) - np.asarray(exact)).max() / np.abs(exact).max())

    differences = jax.tree.map(compute_difference, results, expected)
    sharding = NamedSharding(mesh, layout)
    return {
        "difference": {name: np.max([*differences[name].values()]) for name in NAMES},
        "keeps sharding": {
            name: all(
                results[name][k].sharding.is_equivalent_to(sharding, 2) for k in ("value", "x")
            )
            for name in NAMES
        },
        "collectives": sorted(set(re.findall(COLLECTIVES, compiled.as_text()))),
    }


if __name__ == "__main__":
    arguments = make_arguments()
    expected = jax.jit(partial(compute_values_and_gradients, apply_activations, apply_dropout))(
        arguments
    )
    cases = {
        f"{mode} {layout}": run_case(mode, LAYOUTS[layout], arguments, expected)
        for mode in MODES
        for layout in LAYOUTS
    }
    print(json.dumps(cases))
