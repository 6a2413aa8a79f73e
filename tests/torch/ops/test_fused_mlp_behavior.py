"""The fused MLP's Triton kernels behind `fuse`, `mlp` and `SelfNormalizingMLP`."""

import copy
import gc
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from defined import lrelu
from fusing import compute_results, measure_peak_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from mlps import create_model, record_launches, split_small_inputs, use_precision_mode
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_backends import GPU, needs_triton

import elukit
import elukit.torch as ek
from elukit.torch.backends import availability
from elukit.torch.dispatch import selection, thresholds

pytestmark = [needs_triton, pytest.mark.moves_to_gpu]
WIDTHS = (6, 8, 8, 3)
FORWARD = ["mlp_pack", "mlp_forward"]
BACKWARD = ["mlp_backward", "mlp_parameter_gradients"]
LAUNCH = "elukit.torch.backends.gpu.launcher.CompiledLauncher.launch"


def create_models(widths=WIDTHS, *arguments, **keywords):
    """Return the baseline and a fused copy."""
    baseline = create_model(widths, *arguments, **keywords)
    fused = copy.deepcopy(baseline)
    ek.fuse(fused)
    return baseline, fused


def create_input(*shape, requires_grad=False):
    return torch.randn(shape or (5, WIDTHS[0]), device=GPU, requires_grad=requires_grad)


@contextmanager
def select_by_default():
    """Select the kernels from 4 rows and up to 16 columns, as a measured GPU would."""
    limits = thresholds.FusedMLPLimits(min_row_count=4, max_width=16)
    with (
        mock.patch.multiple(
            thresholds,
            FUSED_MLP={"": limits},
            get_fused_mlp_limits=lambda *_: limits,
            MIN_ROW_COUNT=1,
        ),
        mock.patch.dict(selection._DEVICE_BACKENDS, {GPU: "triton"}),
        mock.patch.dict(selection.cache, clear=True),
        mock.patch.object(selection, "_double_backward_widths", set()),
        mock.patch.object(availability, "failures", {}),
    ):
        yield


@pytest.fixture
def launches():
    with select_by_default(), record_launches() as names:
        yield names


def test_the_kernels_run_only_if_forced_or_measured():
    _, fused = create_models()
    x = create_input(1024, 6)
    with record_launches() as names, torch.no_grad():
        with mock.patch.dict(thresholds.FUSED_MLP, clear=True), mock.patch.dict(selection.cache):
            fused(x)
        assert names == []
        with ek.backend("triton"):
            fused(x[:1])
    assert names == FORWARD


def test_the_limits_and_the_report_agree(launches):
    baseline, fused = create_models()
    assert "one Triton kernel with its Linear layers from 4 rows" in str(ek.fuse(fused))
    fused(create_input(3, 6))
    create_models((6, 17, 3))[1](create_input())
    ek.fuse(baseline, recompute=False)
    baseline(create_input())
    assert launches == []
    fused(create_input(4, 6))
    assert launches == FORWARD


@pytest.mark.parametrize("depth", [2, 12])
def test_a_step_is_six_launches_and_no_torch_matmul(depth):
    with ek.backend("triton"):
        _, fused = create_models((6, *[8] * depth), nn.ReLU, activate_final=True)
        x = create_input(70, 6, requires_grad=True)
        with (
            split_small_inputs(),
            record_launches() as names,
            use_precision_mode("autocast"),
            torch.autograd.profiler.profile() as profile,
        ):
            output = fused(x)
            output.backward(output.detach())
    assert names == FORWARD + BACKWARD * 2
    assert not [e for e in profile.function_events if e.name.endswith(("mm", "matmul", "linear"))]


def test_inference_saves_nothing_and_is_bitwise_equal_to_training(launches):
    _, fused = create_models((6, 8, 16, 16, 16, 16, 4, 3))
    x = create_input()
    with use_precision_mode("autocast"):
        expected = fused(x)
        with torch.inference_mode():
            output = fused(x)
    assert torch.equal(output, expected)
    assert (output.grad_fn, launches) == (None, FORWARD * 2)


@pytest.mark.parametrize("shape", [(0, 6), (6,), (2, 3, 6), (65, 6)])
def test_batch_dimensions_and_strides(shape):
    baseline, fused = create_models(activate_final=True)
    for model in (baseline, fused):
        model[2].weight.data = model[2].weight.data.t().contiguous().t()
    x = create_input(*shape[:-1], 12, requires_grad=True)
    gradients = []
    for model in (baseline, fused):
        with ek.backend("triton") if model is fused else nullcontext():
            output = model(x[..., ::2])
        gradients.append((output, torch.autograd.grad(output.sum(), [x, *model.parameters()])))
    assert_close(*gradients)
    assert not gradients[1][0].detach_().requires_grad


@settings(max_examples=20)
@given(st.data())
def test_absent_biases_frozen_layers_and_partial_gradients(data):
    torch.manual_seed(0)
    model = create_model((8, 8, 8, 8, 8, 8))
    for layer in data.draw(st.sets(st.sampled_from([0, 2, 4, 6, 8]), max_size=2)):
        model[layer].bias = None
    x = create_input(5, 8)
    tensors = [x, *model.parameters()]
    trained = data.draw(st.sets(st.integers(0, len(tensors) - 1), min_size=1))
    requested = [tensors[i] for i in data.draw(st.sets(st.sampled_from([*trained]), min_size=1))]
    for index, tensor in enumerate(tensors):
        tensor.requires_grad_(index in trained)
    expected = torch.autograd.grad(model(x).sin().sum(), requested)
    ek.fuse(model)
    with ek.backend("triton"), record_launches() as names:
        assert_close(torch.autograd.grad(model(x).sin().sum(), requested), expected)
    assert names[:3] == FORWARD + BACKWARD[:1]


def test_each_layer_may_have_a_different_activation(launches):
    baseline = create_model((6, 8, 8, 8, 8, 3))
    baseline[1], baseline[3], baseline[7] = nn.ELU(0.3), nn.GELU(), nn.Softplus(2, 3)
    fused = copy.deepcopy(baseline)
    ek.fuse(fused)
    x = create_input()
    assert_close(compute_results(fused, x), compute_results(baseline, x))
    assert launches == FORWARD + BACKWARD


@elukit.activation
def infinite_at_zero(z):
    return elukit.elementary.log(z * z)


@pytest.mark.parametrize("activation", [lrelu, infinite_at_zero])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_padding_does_not_affect_a_defined_activation(launches, activation, requires_grad):
    x = create_input().abs() + 1
    weights = [create_input(8, 6).abs().requires_grad_(requires_grad), create_input(3, 8).abs()]
    expected = activation(F.linear(activation(F.linear(x, weights[0])), weights[1]))
    launches.clear()
    output = ek.mlp(x, weights, activation=activation, activate_final=True)
    assert_close(output, expected)
    assert launches == FORWARD
    if requires_grad:
        assert_close(*(torch.autograd.grad(y.sum(), weights[0]) for y in (output, expected)))


@pytest.mark.parametrize("mode", ["tf32", "float32", "autocast"])
def test_a_nan_or_an_infinity_stays_in_its_row(launches, mode):
    _, fused = create_models()
    x = create_input()
    x[1, 0], x[3, 2] = torch.inf, torch.nan
    x.view(torch.int32)[2, 1] = 0x7FFFFFFF  # This is the NaN that a GPU's arithmetic returns.
    with use_precision_mode(mode):
        is_finite = fused(x).isfinite()
    assert is_finite.tolist() == [[row in (0, 4)] * 3 for row in range(5)]


def test_the_self_normalizing_network(launches):
    model = ek.SelfNormalizingMLP(6, [8, 8], 3, dropout=0.1, device=GPU).eval()
    x = create_input()
    assert_close(compute_results(model, x), compute_results(nn.Sequential(*model.layers), x))
    assert launches == FORWARD + BACKWARD


@pytest.mark.parametrize("case", ["wide", "float64", "learnable", "hook"])
def test_other_calls_fall_back_to_the_elementwise_kernel(case):
    widths = (6, 1025, 3) if case == "wide" else (6, 8, 3)
    baseline, fused = create_models(widths, nn.PReLU if case == "learnable" else nn.ELU)
    x = create_input().to(torch.float64 if case == "float64" else torch.float32)
    for model in (baseline.to(x), fused.to(x)) * (case == "hook"):
        model[1].register_forward_hook(lambda module, arguments, output: output * 2)
    expected = compute_results(baseline.to(x), x)
    with ek.backend("triton"), record_launches() as names:
        assert_close(compute_results(fused.to(x), x), expected)
    assert set(names) - {"reduce_partial_sums"} == {"activation"}


def compute_penalty(model, x, frozen_count=0):
    for parameter in [*model.parameters()][:frozen_count]:
        parameter.requires_grad_(False)
    output = model(x).float()
    inputs = [t for t in (x, *model.parameters()) if t.requires_grad]
    gradients = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(output.sum() + sum(g.square().sum() for g in gradients), inputs)


@pytest.mark.parametrize(
    ("needs_input_grad", "frozen_count", "mode"),
    [(True, 0, "float32"), (True, 1, "float32"), (False, 2, "float32"), (True, 0, "autocast")],
)
def test_double_backward(launches, needs_input_grad, frozen_count, mode):
    baseline, fused = create_models(WIDTHS, nn.SiLU, activate_final=True)
    x = create_input(2, 3, 6, requires_grad=needs_input_grad)
    tolerances = {"rtol": 0.05, "atol": 0.1} if mode == "autocast" else {}
    with use_precision_mode(mode):
        expected = compute_penalty(baseline, x, frozen_count)
        for _ in range(2):
            assert_close(compute_penalty(fused, x, frozen_count), expected, **tolerances)
    # The first step shows that the gradient is differentiated, so the second runs separate layers.
    assert launches.count("mlp_forward") == 1


def compute_batched_gradient(model, x):
    cotangents = torch.eye(15, device=GPU).view(15, 5, 3)
    return torch.autograd.grad(model(x), x, cotangents, is_grads_batched=True)


def compute_gradient_in_dispatch_mode(model, x):
    loss = model(x).sin().sum()
    with FlopCounterMode(display=False) as counter:
        return torch.autograd.grad(loss, x), counter.get_total_flops() > 0


def compute_checkpointed_gradient(model, x, use_reentrant):
    checkpoint(model, x, use_reentrant=use_reentrant).sin().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def compute_gradient_twice(model, x):
    loss = model(x).sin().sum()
    return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]


@pytest.mark.parametrize(
    "transform",
    [
        compute_batched_gradient,
        compute_gradient_in_dispatch_mode,
        compute_gradient_twice,
        partial(compute_checkpointed_gradient, use_reentrant=True),
        partial(compute_checkpointed_gradient, use_reentrant=False),
        lambda model, x: torch.func.jacrev(model)(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: torch.vmap(model)(x.expand(2, 5, 6)),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
    ],
)
def test_transforms_give_the_baseline_results(launches, transform):
    x = create_input(requires_grad=True)
    assert_close(*(transform(model, x) for model in create_models()))


@pytest.mark.parametrize("case", ["autocast", "frozen first weight", "strided"])
def test_x_may_be_modified_wherever_the_baseline_allows_it(launches, case):
    leaf, gradients = create_input(2, 3, 6, requires_grad=True), []
    for model in create_models((6, 8, 6)):
        model[0].weight.requires_grad_(case != "frozen first weight")
        x = (leaf * 1).transpose(0, 1) if case == "strided" else leaf * 1
        with use_precision_mode("autocast" if case == "autocast" else "float32"):
            x += model(x)
        gradients.append(torch.autograd.grad(x.sum(), [leaf, model[2].weight]))
    assert_close(*gradients, rtol=0.03, atol=0.03)
    assert launches == FORWARD + BACKWARD


def test_a_changed_or_freed_operand_raises(launches):
    _, fused = create_models()
    for modify, message in (
        (lambda x: x.mul_(2), "modified by an inplace operation"),
        (lambda x: setattr(x, "data", x[:2]), "saved input"),
        (lambda x: x.untyped_storage().resize_(0), "freed or shrunk"),
    ):
        loss = fused(x := create_input()).sum()
        modify(x)
        with pytest.raises(RuntimeError, match=message):
            loss.backward()
    fused[2].weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        fused(create_input())


def test_invalid_arguments_raise_the_baseline_errors(launches):
    _, fused = create_models()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fused(create_input(5, 7))
    with pytest.raises(RuntimeError, match="same dtype"):
        fused(create_input().half())
    with pytest.raises(ValueError, match="alpha"):
        ek.mlp(create_input(), [fused[0].weight, fused[2].weight], activation=ek.celu, alpha=0)


def test_the_backward_pass_frees_computed_weights(launches):
    weights = [create_input(6, 6, requires_grad=True) * 2 for _ in range(2)]
    loss, reference = ek.mlp(create_input(), weights).sum(), weakref.ref(weights[0])
    del weights
    loss.backward()
    gc.collect(1)
    assert (reference(), launches) == (None, FORWARD + BACKWARD)


def test_launches_with_other_signatures_share_no_compiled_kernel(launches, monkeypatch):
    signatures = {}

    def record_signature(self, device, tensors):
        if self.kernel.__name__ != "elukit_mlp_pack":
            signature = len(tensors), *map(len, self.arguments[0])
            assert signatures.setdefault(id(self.variants), signature) == signature

    monkeypatch.setattr(LAUNCH, record_signature)
    for first_activation in (nn.Softplus(2, 3), nn.Tanh()):
        _, fused = create_models()
        fused[0].requires_grad_(False)
        fused[1] = first_activation
        ek.fuse(fused)
        fused(create_input()).sum().backward()
    assert len(signatures) == 6


def test_no_cache_keeps_the_parameters_alive(launches):
    _, fused = create_models()
    fused(create_input()).sum().backward()
    weight = weakref.ref(fused[0].weight)
    del fused
    gc.collect(1)
    assert weight() is None


@pytest.mark.parametrize("failing_kernel", FORWARD[1:] + BACKWARD[1:])
def test_a_kernel_that_cannot_compile_falls_back(launches, failing_kernel, monkeypatch):
    from elukit.torch.backends.gpu.launcher import CompiledLauncher

    def launch_or_fail(self, *arguments, launch=CompiledLauncher.launch):
        if self.kernel.__name__.endswith(failing_kernel):
            raise availability.KernelUnavailableError(
                "triton", ValueError("ptxas"), affects_backend=False
            )
        launch(self, *arguments)

    monkeypatch.setattr(LAUNCH, launch_or_fail)
    baseline, fused = create_models()
    for model in (baseline, fused):
        model[0].requires_grad_(False)
    x = create_input()
    with pytest.warns(UserWarning, match="for fused mlp in torch.float32.*ptxas") as warnings:
        for _ in range(2):
            outputs = [(model(x), model[2].weight) for model in (baseline, fused)]
            assert_close(*((y, torch.autograd.grad(y.sin().sum(), w)) for y, w in outputs))
    assert (len(warnings), launches.count("mlp_pack")) == (1, 1)
    with pytest.raises(RuntimeError, match="ptxas"):
        ek.backend("triton")(fused.__call__)(x).sum().backward()


@pytest.mark.parametrize("interface", ["fuse", "mlp", "self-normalizing"])
def test_a_compiled_model_is_one_operator_for_any_row_count(interface):
    torch.compiler.reset()
    baseline, model = create_models(activate_final=True)
    function = model
    if interface == "mlp":
        weights, biases = [m.weight for m in model[::2]], [m.bias for m in model[::2]]
        function = partial(ek.mlp, weights=weights, biases=biases, activate_final=True)
    elif interface == "self-normalizing":
        function = model = ek.SelfNormalizingMLP(6, [8], 3, device=GPU)
        baseline = copy.deepcopy(model.layers)
    is_inductor = interface == "fuse" or GPU == "cuda"
    counter = CompileCounterWithBackend("inductor" if is_inductor else "aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    graph_counts = []
    for row_count in (5, 9):
        x = create_input(row_count, 6, requires_grad=True)
        with ek.backend("triton"), record_launches() as names:
            output = compiled(x)
            gradients = torch.autograd.grad(output.sin().sum(), [x, *model.parameters()])
        assert_close((output, gradients), compute_results(baseline, x))
        assert names == FORWARD + BACKWARD
        graph_counts.append(len(counter.graphs))
    assert graph_counts[0] == graph_counts[1]
    graph = counter.graphs[-1]
    targets = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    assert [t for t in targets if "elu" in t or "linear" in t] == ["elukit.mlp.default"]


def test_a_compiled_model_keeps_the_kernels_when_the_row_count_becomes_dynamic(launches):
    torch.compiler.reset()
    model = ek.SelfNormalizingMLP(6, [8], 3, device=GPU).requires_grad_(False)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for row_count in (5, 6, 7):
        compiled(create_input(row_count, 6))
    assert launches == FORWARD * 3
    model.layers.forward = torch.neg
    torch.compiler.reset()
    assert_close(compiled(x := create_input()), -x)


def test_a_compiled_model_selects_the_kernels_by_default_under_autocast(launches):
    torch.compiler.reset()
    _, fused = create_models()
    x, compiled = create_input(), torch.compile(fused, backend="aot_eager", fullgraph=True)
    with use_precision_mode("autocast"):
        assert_close(compute_results(compiled, x), compute_results(fused, x), rtol=0, atol=0)
        with torch.no_grad():
            compiled(x)
        fused[0].register_forward_hook(lambda module, arguments, output: output * 0)
        torch.compiler.reset()
        assert_close(compiled(x), fused(x))
    assert launches[:10] == (FORWARD + BACKWARD) * 2 + FORWARD


@pytest.mark.parametrize("mode", ["float32", "autocast"])
def test_rsl_rls_step_holds_its_pre_activations_and_half_of_their_gradients(mode, monkeypatch):
    if GPU == "cuda":
        pytest.skip("the benchmark measures the memory on a GPU")
    monkeypatch.setattr(LAUNCH, lambda *_: None)
    _, fused = create_models((235, 512, 256, 128, 12))
    x, itemsize, saved_width = create_input(24576, 235), 4, 896
    if mode == "autocast":
        itemsize, saved_width = 2, 896 + 240
    with ek.backend("triton"), use_precision_mode(mode):
        assert measure_peak_bytes(fused, x) < 1.1 * 24576 * (saved_width + 912 / 2) * itemsize


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["float32", "tf32", "autocast"])
def test_cuda_graph_replays_are_bitwise_equal_to_eager(mode):
    _, fused = create_models((235, 512, 256, 128, 12))
    x, stream, graph = create_input(24576, 235), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def compute_gradients():
        with ek.backend("triton"), use_precision_mode(mode):
            loss = fused(x).float().square().sum()
        return torch.autograd.grad(loss, [*fused.parameters()])

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = compute_gradients()
    with torch.cuda.graph(graph, stream=stream):
        gradients = compute_gradients()
    for _ in range(50):
        graph.replay()
        assert all(map(torch.equal, gradients, expected))
