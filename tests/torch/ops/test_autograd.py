"""The PyTorch functions under autograd, its transforms and tracers."""

import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from calls import (
    CALLS,
    TRANSFORMS,
    call_elukit,
    call_native,
    compute_gradients,
    create_leaves,
    parametrize_calls,
)
from checks import assert_within_contract
from dispatch_overrides import record_kernel_calls
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_backends import KERNELS, TORCH

import elukit.torch as ek

pytestmark = pytest.mark.usefixtures("size")
parametrize_backends = pytest.mark.parametrize("backend", TORCH)


@parametrize_calls
def test_first_and_second_order_in_every_mode(call):
    assert torch.autograd.gradcheck(
        call, create_leaves(), check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(call, create_leaves(), check_fwd_over_rev=True)


@parametrize_backends
def test_third_order(backend):
    def compute_first_derivatives(x, b):
        with backend.activate_backend():
            y = ek.celu(x, 0.7, bias=b, residual=x)
        return torch.autograd.grad(y.square().sum(), (x, b), create_graph=True)

    assert torch.autograd.gradgradcheck(
        compute_first_derivatives, create_leaves(backend.device)[:2], fast_mode=True
    )


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func(transform):
    x, b, *_ = create_leaves()
    assert_close(transform(call_elukit)(x, b), transform(call_native)(x, b), rtol=1e-12, atol=0)


@pytest.mark.parametrize("name", ["vmap", "grad", "jvp", "per-sample gradients"])
def test_only_large_calls_under_torch_func_run_the_kernels(name, size):
    with record_kernel_calls() as calls:
        TRANSFORMS[name](call_elukit)(*create_leaves()[:2])
    assert len(calls) == (0 if size == "small" else 1 if name == "vmap" else 2)


def test_the_derivative_is_accurate_where_only_an_outer_transform_differentiates():
    def compute_inner_gradient(x):
        return torch.func.grad(lambda w: (w * call_elukit(x, torch.zeros(1))).sum())(torch.ones(()))

    assert_close(
        torch.func.grad(compute_inner_gradient)(torch.tensor([-30.0])).log(), torch.tensor([-30.0])
    )


def test_forward_mode_is_accurate_for_large_negative_inputs():
    x = torch.linspace(-80, 1, 500)
    with forward_ad.dual_level():
        derivative = forward_ad.unpack_dual(
            ek.elu(forward_ad.make_dual(x, torch.ones(500)))
        ).tangent
    assert_within_contract("elu", "derivative", x.numpy(), derivative.double().numpy(), "float32")


TRACERS = {
    "jit.trace": lambda f, *inputs: torch.jit.trace(f, inputs),
    "make_fx": lambda f, *inputs: make_fx(f)(*inputs),
    "make_fx symbolic": lambda f, *inputs: make_fx(f, tracing_mode="symbolic")(*inputs),
    "make_fx pre_dispatch": lambda f, *inputs: make_fx(f, pre_dispatch=True)(*inputs),
    "symbolic_trace": lambda f, *inputs: torch.fx.symbolic_trace(f),
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_trace_computes_new_inputs(tracer):
    if tracer is TRACERS["jit.trace"] and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    call_elukit(*create_leaves()[:2])  # The tracer must ignore the cached launch plan.
    traced = tracer(call_elukit, *create_leaves()[:2])
    x, b, *_ = create_leaves()
    assert_close(traced(x, b), call_native(x, b))
    assert_close(compute_gradients(traced, x, b), compute_gradients(call_native, x, b))


def test_tracing_only_the_backward_pass():
    x, b, g, _ = create_leaves()
    y = call_elukit(x, b)
    traced = make_fx(lambda g: torch.autograd.grad(y, (x, b), g))(g.detach())
    assert_close(traced(2 * g), torch.autograd.grad(call_native(x, b), (x, b), 2 * g))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x, b, *_ = create_leaves()
    checkpoint(call_elukit, x, b, use_reentrant=reentrant).square().sum().backward()
    assert_close((x.grad, b.grad), compute_gradients(call_native, x, b))


def test_saved_tensor_hooks_may_change_strides():
    x, b = torch.randn(40, 30).t().requires_grad_(), torch.randn(40, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        assert_close(compute_gradients(call_elukit, x, b), compute_gradients(call_native, x, b))


@parametrize_backends
def test_an_incoming_gradient_with_zero_strides(backend):
    x, b, *_ = create_leaves(backend.device)
    result = torch.autograd.grad(backend.call("elu", x=x, bias=b).sum(), (x, b))
    assert_close(result, torch.autograd.grad(call_native(x, b).sum(), (x, b)))


def test_the_gradients_of_x_and_the_residual_do_not_alias():
    x, _, r, _ = create_leaves()
    for _ in range(2):
        ek.elu(x, residual=r).sum().backward()
    assert x.grad.data_ptr() != r.grad.data_ptr()
    assert_close(r.grad, 2 * torch.autograd.grad(F.elu(x + r).sum(), r)[0])


def test_autocast_keeps_half_activations_and_a_float32_bias_gradient():
    layer, b = torch.nn.Linear(4, 3, bias=False), torch.zeros(3, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        z = layer(torch.randn(5, 4))
        y = call_elukit(z, b)
    y.sum().backward()
    assert (y.dtype, b.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(b.grad, z.float().clamp(max=0).exp().sum(0))


def test_inference_mode_and_its_tensors():
    x, b, *_ = create_leaves()
    with torch.inference_mode():
        inference_tensor = x.clone()
        assert_close(call_elukit(inference_tensor, b), call_native(x, b))
    assert_close(
        *(torch.autograd.grad(f(inference_tensor, b).sum(), b) for f in (call_elukit, call_native))
    )


def test_subclasses_lazy_views_and_meta_tensors_fall_back():
    class TensorSubclass(torch.Tensor):
        pass

    x = torch.randn(4, 3)
    assert type(ek.elu(x.as_subclass(TensorSubclass))) is TensorSubclass
    negated = torch.complex(x, x)[0].conj().imag
    assert_close(call_elukit(x, negated), call_native(x, -x[0]))
    assert call_elukit(x.to("meta"), x[0].to("meta")).shape == x.shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_derivative_meets_the_contract_with_create_graph(dtype):
    x = torch.linspace(-80, 1, 500, dtype=dtype, requires_grad=True)
    for alpha in (1.0, torch.tensor(1.0, requires_grad=True)):
        (derivative,) = torch.autograd.grad(ek.elu(x, alpha).sum(), x, create_graph=True)
        z, derivative = (np.asarray(t.detach().double()) for t in (x, derivative))
        assert_within_contract("elu", "derivative", z, derivative, str(dtype)[6:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_saved_tensor_hooks_may_change_the_dtype(dtype):
    x, b = (torch.randn(s).bfloat16().float().requires_grad_() for s in ((30, 40), 40))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.to(dtype), lambda t: t):
        results = call_elukit(x, b), call_native(x, b)
    grad = torch.randn(30, 40)
    assert_close(*(torch.autograd.grad(y, (x, b), grad) for y in results))


STORAGE_RESIZES = {
    "freed": lambda t: t.untyped_storage().resize_(0),
    "shrunk": lambda t: t.untyped_storage().resize_(t.nbytes - 8),
}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("invalidate", STORAGE_RESIZES.values(), ids=STORAGE_RESIZES)
@pytest.mark.parametrize("operand", range(4), ids=["x", "bias", "residual", "alpha"])
def test_a_kernel_never_reads_past_a_storage(backend, invalidate, operand):
    x, b, r, w = operands = [t.detach().clone() for t in create_leaves(backend.device)]
    invalidate(operands[operand])
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        backend.call("elu", x, alpha=w, bias=b, residual=r)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    "invalidate", [*STORAGE_RESIZES.values(), lambda t: setattr(t, "data", t.data[:1])]
)
def test_a_saved_tensor_with_a_freed_or_shrunk_storage_raises(backend, invalidate):
    x, b, *_ = create_leaves(backend.device)
    y = backend.call("elu", x, bias=b)
    invalidate(x)
    with pytest.raises(RuntimeError, match=r"freed or shrunk|no longer fits"):
        y.square().sum().backward()


@pytest.mark.parametrize("modify", [torch.Tensor.neg_, lambda b: b.data.neg_()])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_bias_may_change_between_the_passes(modify, dtype):
    x, b = (t.detach().to(dtype).requires_grad_() for t in create_leaves()[:2])
    expected, y = compute_gradients(call_elukit, x, b), call_elukit(x, b)
    with torch.no_grad():
        modify(b)
    assert_close(torch.autograd.grad(y.square().sum(), (x, b)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("counted_pass", ["forward", "backward"])
def test_a_dispatch_mode_around_one_pass_of_a_checkpoint(counted_pass):
    x, b, *_ = create_leaves()
    with FlopCounterMode(display=False) if counted_pass == "forward" else nullcontext():
        y = checkpoint(call_elukit, x, b, use_reentrant=False)
    with FlopCounterMode(display=False) if counted_pass == "backward" else nullcontext():
        y.square().sum().backward()
    assert_close((x.grad, b.grad), compute_gradients(call_native, x, b))


def call_in_dual_level(vjp, v):
    with forward_ad.dual_level():
        return vjp(v)


def call_while_another_thread_compiles(vjp, v):
    results = []

    def backend(graph, _):
        thread = threading.Thread(target=lambda: results.append(vjp(v)))
        thread.start()
        thread.join()
        return graph

    torch.compiler.reset()
    torch.compile(lambda t: t + 1, backend=backend)(torch.ones(1))
    return results[0]


RECOMPUTATION_MODES = {
    "vmap": lambda vjp, v: torch.vmap(vjp)(v[None])[0],
    "batched gradients": lambda vjp, v: vjp(v[None], is_grads_batched=True)[0],
    "forward mode": call_in_dual_level,
    "another thread compiles": call_while_another_thread_compiles,
}


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.slow), torch.float32]
)
@pytest.mark.parametrize("run", RECOMPUTATION_MODES.values(), ids=RECOMPUTATION_MODES)
def test_a_checkpoint_may_recompute_in_any_execution_mode(dtype, run):
    _, *operands = (t.detach().to(dtype).requires_grad_() for t in create_leaves())
    x = torch.randn(len(CALLS), 2, 3, dtype=dtype, requires_grad=True)  # One slice per call.
    pairs, v = [*zip(CALLS.values(), x, strict=True)], torch.randn_like(x)
    y = torch.stack([checkpoint(*pair, *operands, use_reentrant=False) for pair in pairs])
    actual = run(lambda v, **options: torch.autograd.grad(y, x, v, **options)[0], v)
    y = torch.stack([call(x_slice, *operands) for call, x_slice in pairs])
    assert_close(actual, torch.autograd.grad(y, x, v)[0])
