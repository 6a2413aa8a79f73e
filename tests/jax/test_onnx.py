"""Conversion with jax2onnx. Importing it patches JAX permanently, so it runs in a subprocess."""

import subprocess
import sys
from importlib.util import find_spec

import pytest


def check_conversions():
    from contextlib import nullcontext
    from functools import partial

    import jax
    import numpy as np
    import onnxruntime
    from flax import nnx
    from jax2onnx import to_onnx

    import elukit.jax as ej
    from elukit.jax import nnx as layers

    x = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)

    def convert(function, context):
        """Check the graph's result, and return its operators."""
        expected = function(x)
        with context:
            model = to_onnx(function, [("batch", 8)])
        session = onnxruntime.InferenceSession(model.SerializeToString())
        (actual,) = session.run(None, {session.get_inputs()[0].name: x})
        np.testing.assert_allclose(actual, expected, 1e-5, 2e-6)
        np.testing.assert_array_equal(function(x), expected)
        with ej.backend("stock"):  # None of the converter's operations has stayed in a cache.
            np.testing.assert_allclose(function(x), expected, 1e-5, 2e-6)
        return [node.op_type for node in model.graph.node]

    for context in (nullcontext, partial(ej.backend, "stock")):
        assert convert(ej.elu, context()) == ["Elu"]
        assert convert(layers.MLP(8, [8, 8, 2], rngs=nnx.Rngs(0)), context()).count("Elu") == 2
    assert convert(jax.jit(lambda x: ej.elu(x, 0.5, bias=x[0])), ej.backend("stock")).count("Elu")
    for name in set(ej.__all__) - {"alpha_dropout", "backend", "pelu", "prelu", "xielu"}:
        convert(getattr(ej, name), nullcontext())
    for layer in (layers.XIELU(), layers.PELU(), layers.PReLU(), layers.BiasELU(8)):
        convert(layer, nullcontext())


@pytest.mark.skipif(not find_spec("jax2onnx"), reason="needs jax2onnx")
@pytest.mark.slow
def test_onnxruntime_runs_a_converted_model():
    result = subprocess.run([sys.executable, "-P", __file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    check_conversions()
