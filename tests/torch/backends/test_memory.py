"""Layouts, allocations and `inplace=True`."""

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch_backends import KERNELS, TORCH

import elukit.torch as ek

#: For the tests that force no back end, and so depend on the size thresholds.
parametrize_sizes = pytest.mark.usefixtures("size")
parametrize_backends = pytest.mark.parametrize("backend", TORCH)


def count_large_allocations(function, x):
    """Count the allocations of at least half x's size."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    usage = "self_cpu_memory_usage" if x.is_cpu else "self_device_memory_usage"
    return sum(getattr(event, usage) >= x.nbytes / 2 for event in profiler.events())


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("layout", ["contiguous", "channels last", "sliced"])
def test_only_the_output_is_allocated_and_it_keeps_the_layout(backend, layout):
    x = torch.randn(8, 16, 12, 22, device=backend.device)
    x = {
        "contiguous": x,
        "channels last": x.contiguous(memory_format=torch.channels_last),
        "sliced": x[..., 1:-1],
    }[layout].requires_grad_()
    b = torch.randn(16, device=backend.device, requires_grad=True)

    def forward():
        return backend.call("elu", x=x, bias=b, dim=1)

    y = forward()
    assert y.stride() == F.elu(x).stride()
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors if t is not None and t.ndim > 1] == [
        x.data_ptr()
    ]
    assert count_large_allocations(forward, x) == 1
    torch.autograd.grad(y, (x, b), y, retain_graph=True)
    assert count_large_allocations(lambda: torch.autograd.grad(y, (x, b), y), x) == 1


@parametrize_sizes
def test_storage_stays_resizable():
    x, b = torch.randn(4, 8), torch.randn(8)
    for tensor in (ek.elu(x, bias=b), x, b):
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("shape", "dim"), [((2**22 + 3, 513), 1), ((2, 2**30 + 7), 0)])
@pytest.mark.slow
def test_more_than_2_to_the_31_elements(shape, dim, device, large):
    if device == "cpu" and psutil.virtual_memory().available < 12e9:
        pytest.skip("needs 12 GB of memory")
    x = torch.full(shape, -1.0, dtype=torch.bfloat16, device=device)
    x[-1, -5:] = 2.0
    b = torch.zeros(shape[dim], device=device, requires_grad=True)
    y = ek.elu(x, bias=b, dim=dim)
    assert y[-1, -6:].tolist() == [-0.6328125] + [2.0] * 5
    bounds = y.view(-1)[:-5].view(torch.int16).aminmax()  # This is faster than in bfloat16.
    assert [bound.view(torch.bfloat16).item() for bound in bounds] == [-0.6328125] * 2
    edge = torch.autograd.graph.get_gradient_edge(y)
    del y  # Its memory is needed for the gradient.
    (db,) = torch.autograd.grad(edge, b, x)
    assert_close(
        db[0], -torch.tensor(-1.0, device=device).exp() * shape[1 - dim], rtol=2**-20, atol=0
    )


@parametrize_backends
@pytest.mark.parametrize("name", ["elu", "selu", "celu", "leaky_relu", "elu_plus_one"])
def test_inplace_gives_the_same_values_and_gradients(backend, name):
    shapes = (9, 20), (20,), (9, 20)
    x, b, r = (torch.randn(s, device=backend.device, requires_grad=True) for s in shapes)
    target = x.clone()
    y = backend.call(name, x=target, bias=b, residual=r, inplace=True)
    expected = backend.call(name, x=x, bias=b, residual=r)
    assert y is target
    assert torch.equal(y, expected)
    assert_close(*(torch.autograd.grad(t.sum(), (x, b, r)) for t in (y, expected)))


VIEWS = {
    "dense": lambda t: t.view(-1, 4),
    "rows": lambda t: t[1:3],
    "columns": lambda t: t[:, 2:6],
}


@parametrize_sizes
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("alpha", [0.5, torch.tensor(-0.5).double()], ids=["scalar", "tensor"])
def test_inplace_through_a_view_to_second_order(view, alpha):
    def apply_inplace(x):
        base = x * 1
        target = view(base)
        ek.celu(target, alpha, True, bias=x[0, : target.shape[1]])
        return base

    x = torch.randn(4, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(apply_inplace, x)
    assert torch.autograd.gradgradcheck(apply_inplace, x)


def test_inplace_allocates_nothing(size):
    x, b = torch.randn(64, 64), torch.randn(64, requires_grad=True)
    b = b if size == "large" else None  # The native add allocates a temporary.
    ek.elu(x.clone(), inplace=True, bias=b)
    assert count_large_allocations(lambda: ek.elu(x, inplace=True, bias=b), x) == 0


@parametrize_backends
def test_inplace_with_operands_that_overlap_x(backend):
    x = torch.randn(40, 40, device=backend.device)
    expected = F.elu(x + x[0] + x.t())
    assert_close(backend.call("elu", x=x, inplace=True, bias=x[0], residual=x.t()), expected)


@parametrize_backends
@pytest.mark.parametrize("requires_grad", [False, True])
def test_inplace_increments_the_version_counter(backend, requires_grad):
    y = torch.randn(5, device=backend.device, requires_grad=True).exp()
    loss = y.sum()
    with torch.set_grad_enabled(requires_grad):
        backend.call("elu", x=y, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def clone_in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


INVALID_INPLACE_CALLS = {
    "a leaf": (lambda x: x, {}, "leaf"),
    "a view of a leaf": (lambda x: x[:2], {}, "leaf"),
    "one of several views": (lambda x: (x * 1).chunk(2)[0], {}, "multiple views"),
    "expanded": (lambda x: x.detach().expand(2, 4), {}, "more than one element"),
    "negative": (lambda x: x * 1, {"alpha": -1.0}, "negative"),
    "learnable": (lambda x: x * 1, {"alpha": torch.ones((), requires_grad=True)}, "learnable"),
    "inference": (clone_in_inference_mode, {}, "[iI]nference"),
}


@pytest.mark.parametrize(
    ("create_input", "arguments", "message"),
    INVALID_INPLACE_CALLS.values(),
    ids=INVALID_INPLACE_CALLS,
)
@parametrize_sizes
def test_an_invalid_inplace_call_raises_before_it_writes(create_input, arguments, message):
    x = create_input(torch.full((4,), -1.0, requires_grad=True))
    with pytest.raises(RuntimeError, match=message):
        ek.elu(x, inplace=True, **arguments)
    assert (x == -1).all()


@parametrize_sizes
def test_inplace_with_distinct_storages_that_overlap():
    memory = torch.randn(301).numpy()
    x, residual = torch.from_numpy(memory[1:]), torch.from_numpy(memory[:-1])
    expected = F.elu(x + residual)
    assert_close(ek.elu(x, inplace=True, residual=residual), expected)


@parametrize_sizes
def test_inplace_on_a_sliced_view_does_not_write_the_gaps():
    base = torch.randn(3, 4, 310)
    expected = torch.cat([base[..., :10], F.elu(base[..., 10:])], -1)
    ek.elu(base[..., 10:], inplace=True)
    assert_close(base, expected)


@parametrize_sizes
def test_rows_that_repeat_or_overlap():
    signal = torch.randn(1000)
    for x in (signal.expand(5, -1), signal.unfold(0, 300, 7)):
        assert_close(ek.elu(x), F.elu(x))
