"""torch.compile, always with fullgraph=True."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from arrays import make_array
from calls import (
    CALLS,
    TRANSFORMS,
    call_elukit,
    call_native,
    compute_gradients,
    create_leaves,
)
from checks import (
    ELU_FAMILY,
    OTHER_ACTIVATIONS,
    assert_within_contract,
    check_call,
    check_value_and_derivative,
    parametrize_activations,
    sample_inputs,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch_backends import GPU, Torch

import elukit.torch as ek
from elukit.torch._base.call import ActivationCall, OpSpec

pytestmark = pytest.mark.moves_to_gpu


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


class Compiled(Torch):
    compiler = "inductor"

    def call(self, function, x, **arguments):
        with ek.backend(self.name):
            compiled = torch.compile(getattr(ek, function), fullgraph=True, backend=self.compiler)
            return compiled(x, **arguments)


OPERATOR = Compiled("numba" if GPU == "cpu" else "triton", GPU)


@pytest.mark.parametrize(
    "backend", [OPERATOR, Compiled("torch", GPU)], ids=["operator", "decomposition"]
)
def test_inductor_meets_the_contract(backend):
    x = sample_inputs("float32")
    result = backend.run("elu", x=x)
    assert_within_contract("elu", "value", x, result.value, "float32")
    assert_within_contract("elu", "derivative", x, result.gradients["x"], "float32")

    rng = np.random.default_rng(0)
    x, grad = (make_array(rng.standard_normal((6, 8, 5, 3)), "bfloat16") for _ in range(2))
    bias, alpha = (make_array(rng.uniform(0.5, 1, 8), "float32") for _ in range(2))

    def to_channels_last(key, t):
        return t.contiguous(memory_format=torch.channels_last) if key == "x" else t

    check_call(backend, "celu", grad, 1, to_channels_last, x=x, bias=bias, alpha=alpha)


@pytest.mark.parametrize(
    ("dtype", "compiler"),
    [
        *((dtype, "aot_eager") for dtype in ("float16", "bfloat16", "float32")),
        pytest.param("float32", "inductor", marks=pytest.mark.slow),
    ],
)
@parametrize_activations(
    [*(ELU_FAMILY[i] for i in (4, 7, 11)), OTHER_ACTIVATIONS[4], OTHER_ACTIVATIONS[8]]
)
def test_the_compiled_decomposition_meets_the_contract(name, parameters, dtype, compiler):
    backend = Compiled("torch", GPU)
    backend.compiler = compiler
    check_value_and_derivative(backend, name, parameters, dtype)


@pytest.mark.parametrize("name", ["elu", "selu", "prelu", "xielu", "relu", "silu"])
def test_a_new_row_count_never_recompiles(name):
    call, counter = CALLS[name], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, backend=counter, fullgraph=True, dynamic=True)
    _, b, _, w = create_leaves(GPU)
    for row_count in (5, 2, 3, 16, 1000):
        x, r = (
            torch.randn(row_count, 3, dtype=b.dtype, device=GPU).requires_grad_() for _ in range(2)
        )
        with torch.compiler.set_stance("default" if row_count == 5 else "fail_on_recompile"):
            results = [f(x, b, r, w) for f in (compiled, call)]
        assert_close(*results)
        assert_close(
            *(torch.autograd.grad(y.sum(), (x, b, r, w), materialize_grads=True) for y in results)
        )
    assert torch.ops.elukit.activate.default in [
        node.target for node in counter.graphs[-1].graph.nodes
    ]


def test_a_changing_alpha(size):
    compiled = torch.compile(ek.celu, backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(4, 3)
    for alpha in (0.5, 2.0, -1.0, 1.0):
        assert_close(compiled(x, alpha), F.celu(x, alpha))


@pytest.mark.parametrize("name", ["vmap", "grad", "jvp", "hessian"])
def test_around_torch_func(name):
    x, b, *_ = (t.detach() for t in create_leaves())
    compiled = torch.compile(TRANSFORMS[name](call_elukit), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, b), TRANSFORMS[name](call_native)(x, b), rtol=1e-12, atol=0)


def test_in_place_with_the_eager_backend(size):
    def call(x, b):
        y = x * 2
        ek.elu(y, inplace=True, bias=b)
        return y

    x, b, *_ = create_leaves()
    compiled = torch.compile(call, backend="eager", fullgraph=True)
    assert_close(
        compute_gradients(compiled, x, b),
        compute_gradients(lambda x, b: call_native(x * 2, b), x, b),
    )


def test_the_backend_can_be_forced_inside_a_compiled_function():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def call(x):
        with ek.backend("torch"):
            return ek.elu(x)

    x = torch.randn(5)
    assert_close(call(x), F.elu(x))


@pytest.mark.parametrize("name", ["activate", "forward", "backward"])
def test_the_operators_pass_opcheck(name):
    x, b, r, w = (t.detach() for t in create_leaves(GPU))
    leading_arguments = (r + 1, [True, True]) if name == "backward" else ()
    op_spec = OpSpec("pelu", (None, 0.5), -1, False, False, OPERATOR.name)
    operator = getattr(torch.ops.elukit, name).default
    for view in (x, x.t().contiguous().t()):
        call = ActivationCall(op_spec, view, r, b, (w,))
        results = torch.library.opcheck(operator, (*leading_arguments, *call.flatten()))
        assert set(results.values()) == {"SUCCESS"}


def test_in_place_under_inductor(size):
    """The targets are an intermediate, and views of inputs with a scalar and a tensor alpha."""
    alpha = torch.tensor(0.7, device=GPU)

    def call(g, h, b):
        y = g * 2
        ek.elu(y, inplace=True, bias=b)
        return y, 2 * ek.elu(g[2:], 0.7, inplace=True), 2 * ek.elu(h[2:], alpha, inplace=True)

    leaves = [torch.randn(s, device=GPU, requires_grad=True) for s in ((6, 8), (6, 8), (8,))]
    results = []
    for function in (call, torch.compile(call, fullgraph=True)):
        g, h = leaves[0] * 1, leaves[1] * 1
        tensors = *function(g, h, leaves[2]), g, h
        results.append((tensors, torch.autograd.grad(sum(t.sum() for t in tensors), leaves)))
    assert_close(*results)


@pytest.mark.slow
def test_inductor_may_batch_parallel_layers(large):
    """Each layer's output is then a slice of one buffer, which no kernel may write into."""
    heads = nn.ModuleList(nn.Linear(128, 128, device=GPU) for _ in range(6))
    x, options = torch.randn(128, 128, device=GPU), {"batch_linear_post_grad": {}}

    def call(elu):
        y = torch.cat([elu(head(x)) for head in heads])
        return y * y

    compiled = torch.compile(call, options={"post_grad_fusion_options": options})
    results = compiled(ek.elu), call(F.elu)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.mean(), [*heads.parameters()]) for y in results))


@pytest.mark.slow
def test_slices_with_an_offset_under_inductor(large):
    """The gradients of `cat` and `stack` are slices, which Inductor mishandles for in-place ops."""
    models = [
        nn.Sequential(nn.Linear(8, 8), nn.ELU(inplace), *final_layers).to(GPU)
        for inplace in (False, True)
        for final_layers in ([], [nn.Linear(8, 8)])
    ]

    def call(x):
        outputs = [model(x[5:]) for model in models]
        return torch.cat([*outputs, ek.elu(x * 3), ek.elu(x[5:].clone(), inplace=True)])

    x, grad = torch.randn(10, 8, device=GPU, requires_grad=True), torch.randn(35, 8, device=GPU)
    inputs = [x, *(p for model in models for p in model.parameters())]
    expected = call(x)
    for model in models:
        ek.fuse(model)
    compiled = torch.compile(call, fullgraph=True)
    y = compiled(x)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(t, inputs, grad) for t in (y, expected)))
    with torch.no_grad():
        assert_close(compiled(x), expected)
