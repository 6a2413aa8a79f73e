"""Bias, residual and learnable parameters, over shapes and strides, on every back end."""

import numpy as np
import pytest
from arrays import DTYPES, make_array
from backends import ALL, TORCH
from checks import OTHER_ACTIVATIONS, check_call, parametrize_activations
from hypothesis import assume, given, settings
from hypothesis import strategies as st

each_backend = pytest.mark.parametrize("backend", ALL)

LEARNABLE = {
    "elu": ["alpha"],
    "selu": ["alpha", "scale"],
    "celu": ["alpha"],
    "pelu": ["a", "b"],
    "prelu": ["weight"],
    "leaky_relu": ["negative_slope"],
    "elu_plus_one": [],
    "xielu": ["alpha_p", "alpha_n", "beta"],
}


def sample_normal(rng, shape, dtype):
    return make_array(rng.standard_normal(shape), dtype)


def create_operands(shape, dim, dtype, seed=0):
    rng = np.random.default_rng(seed)
    operands = {key: sample_normal(rng, shape, dtype) for key in ("x", "residual", "grad")}
    return {**operands, "bias": sample_normal(rng, shape[dim], dtype), "dim": dim}


def restride(tensor, order, step):
    """Return a copy of `tensor` with its dimensions stored in `order`, and inner stride `step`."""
    sizes = [tensor.shape[d] for d in order]
    storage = tensor.new_full((*sizes[:-1], sizes[-1] * step + step - 1), float("nan"))
    view = storage[..., step - 1 :: step].permute(np.argsort(order).tolist())
    return view.copy_(tensor)


@st.composite
def draw_layout(draw):
    size = st.one_of(st.integers(1, 5), st.sampled_from([7, 16, 17, 33, 100, 129, 257, 1030]))
    shape = draw(st.lists(size, min_size=1, max_size=4).filter(lambda s: np.prod(s) < 40000))
    order, step = st.permutations(range(len(shape))), st.sampled_from([1, 1, 1, 2])
    strides = {key: (draw(order), draw(step)) for key in ("x", "residual", "grad")}
    if draw(st.booleans()):
        strides = dict.fromkeys(strides, strides["x"])
    strides |= {key: ([0], draw(step)) for key in ("bias", "alpha")}
    return shape, draw(st.integers(-len(shape), len(shape) - 1)), strides


@each_backend
@settings(max_examples=30)
@given(dtype=st.sampled_from(["bfloat16", "float32"]), layout=draw_layout())
def test_any_shape_and_strides(backend, dtype, layout):
    shape, dim, strides = layout
    assume(not backend.is_interpreted or np.prod(shape) < 6000)  # The next test has larger shapes.
    alpha = make_array(np.linspace(-1, 2, shape[dim]), "float32")
    arguments = create_operands(shape, dim, dtype)
    check_call(
        backend,
        "elu",
        set_strides=lambda key, t: restride(t, *strides[key]),
        alpha=alpha,
        **arguments,
    )


@each_backend
@pytest.mark.parametrize(
    "shape",
    [
        (701, 100),
        (9000, 8),
        (23001, 3),
        (33, 2050),
        (3, 23, 1001),
        (70, 21, 49),
        (9, 700, 11),
        (1, 3, 23456),
        (3, 20011),
        (2, 9001, 3),
        (300, 1201),
    ],
    ids=str,
)
def test_shapes_that_span_threads_and_tiles(backend, shape):
    if backend.is_interpreted:
        # The interpreter is slow. These shapes select the same tiling modes with fewer programs.
        shape = {(3, 20011): (3, 1201), (2, 9001, 3): (2, 401, 3)}.get(shape, shape)
    check_call(backend, "elu", **create_operands(shape, 1, "float32"))


@each_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_bias_and_residual_in_each_dtype(backend, dtype):
    check_call(backend, "elu", **create_operands((37, 100), -1, dtype))


@each_backend
@pytest.mark.parametrize("size", [(), (20,)], ids=["scalar", "per channel"])
@pytest.mark.parametrize("name", LEARNABLE)
def test_learnable_parameters(backend, name, size):
    rng = np.random.default_rng(1)
    parameters = {key: make_array(rng.uniform(0.5, 2, size), "float32") for key in LEARNABLE[name]}
    shape = (5, 20, 41) if size else (90, 20)
    check_call(backend, name, **create_operands(shape, 1, "float32"), **parameters)


@each_backend
@parametrize_activations([OTHER_ACTIVATIONS[i] for i in (1, 3, 6, 8)])
def test_bias_and_residual_for_other_activations(backend, name, parameters):
    check_call(backend, name, **create_operands((37, 100), -1, "float32"), **parameters)


@each_backend
def test_an_expanded_parameter_gets_a_gradient_for_each_channel(backend):
    def expand_alpha(key, t):
        return t[:1].expand(len(t)) if key == "alpha" else t

    alpha = np.full(100, 0.5, "f")
    check_call(
        backend,
        "elu",
        set_strides=expand_alpha,
        alpha=alpha,
        **create_operands((37, 100), -1, "float32"),
    )


@each_backend
@pytest.mark.parametrize("size", [(), (1,)])
def test_a_scalar_parameter_with_no_channels(backend, size):
    arguments = create_operands((300, 70), -1, "float16")
    check_call(
        backend, "elu", arguments["grad"], -1, x=arguments["x"], alpha=np.full(size, 0.7, "f")
    )


@each_backend
@pytest.mark.parametrize(
    ("x", "residual", "bias", "result"),
    [
        ("bfloat16", "bfloat16", "float32", "bfloat16"),
        ("float16", "float32", "float16", "float32"),
        ("bfloat16", "float16", "float32", "float32"),
        ("float32", "float64", "float32", "float64"),
    ],
)
def test_only_the_residual_promotes(backend, x, residual, bias, result):
    rng, shape = np.random.default_rng(0), (50, 24)
    arguments = {"x": sample_normal(rng, shape, x), "residual": sample_normal(rng, shape, residual)}
    check_call(
        backend,
        "elu",
        sample_normal(rng, shape, result),
        -1,
        bias=sample_normal(rng, 24, bias),
        **arguments,
    )


@each_backend
def test_z_is_summed_left_to_right_and_not_rounded_to_half(backend):
    def compute_value(dtype, *terms):
        x, bias, residual = (make_array([term], dtype) for term in terms)
        return backend.run("elu", x=x, bias=bias, residual=residual).value

    assert compute_value("float32", 2.0**25, -(2.0**25), 1) == 1
    assert compute_value("float32", 1, 2.0**25, -(2.0**25)) == 0
    assert compute_value("bfloat16", 1, 1024, -1024) == 1


@each_backend
@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 3), (3, 0), (2, 0, 3)], ids=str)
def test_scalar_and_empty_inputs(backend, shape):
    x, bias = np.full(shape, -1.5, "f"), np.full(shape[-1:] or 1, 0.5, "f")
    result = backend.run("elu", x=x, bias=bias, alpha=make_array(1, "float32"))
    assert result.value.shape == result.gradients["x"].shape == shape
    np.testing.assert_array_max_ulp(
        result.value.astype("f"), np.full(shape, np.expm1(-1.0), "f"), 2
    )
    assert result.gradients["bias"].shape == bias.shape
    assert result.gradients["bias"].sum() == pytest.approx(x.size * np.exp(-1), rel=2**-20, abs=0)
    assert result.gradients["alpha"] == pytest.approx(x.size * np.expm1(-1), rel=2**-20, abs=0)


@each_backend
@pytest.mark.parametrize("dim", [0, 1], ids=["inner dimension", "outer dimension"])
def test_long_sums_of_one_sign(backend, dim, monkeypatch):
    row_count = 10_000_000
    if backend.is_interpreted:
        # The interpreter is slow. With one program, 100,000 rows reach the maximum sum length.
        row_count = 100_000
        monkeypatch.setattr("elukit.torch.backends.gpu.elementwise.tiling._MIN_PROGRAM_COUNT", 1)
    x = np.tile(make_array([-0.3, 1.0], "float32"), (row_count, 1))
    x = x if dim else np.ascontiguousarray(x.T)
    result = backend.run("elu", np.full_like(x, 0.1), dim, x=x, bias=np.zeros(2, "f"))
    exact = row_count * float(np.float32(0.1)) * np.exp([float(np.float32(-0.3)), 0])
    assert np.all(np.abs(result.gradients["bias"] - exact) <= backend.sum_bound * exact)


@pytest.mark.parametrize("backend", TORCH)
def test_sums_repeat_bit_for_bit(backend):
    if backend.is_interpreted:
        pytest.skip("the interpreter runs its programs sequentially")
    arguments = create_operands((700, 100), 1, "float32")
    first, second = (backend.run("elu", **arguments).gradients["bias"] for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("backend", TORCH)
@pytest.mark.parametrize("dim", [0, 1, 2, None])
@pytest.mark.parametrize("index", [np.s_[..., 3:-2], np.s_[:, 1:, 5:], np.s_[1:, :, :-5]], ids=str)
def test_trimmed_views_with_long_rows(backend, dim, index):
    def create_trimmed_view(key, t):
        if key != "x":
            return t
        for sizes in ((4, 5, 4006), (4, 6, 4006), (5, 5, 4006)):
            if (view := t.new_full(sizes, float("nan"))[index]).shape == t.shape:
                return view.copy_(t)
        raise AssertionError(index)

    if backend.is_interpreted and (dim, index) != (1, np.s_[:, 1:, 5:]):
        pytest.skip("Triton copies the view for any dim and index, and the interpreter is slow")
    arguments = create_operands((4, 5, 4001), dim or 0, "float32")
    arguments["x"] = make_array(arguments["x"], "bfloat16")
    if dim is None:
        del arguments["bias"]
    check_call(backend, "elu", set_strides=create_trimmed_view, **arguments)
