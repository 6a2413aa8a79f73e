"""Fused models compared with the baseline on a GPU, above the real size thresholds."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_backends import GPU as DEVICE

import elukit.torch as ek

pytestmark = pytest.mark.gpu

WIDTH = 256
ROW_COUNT = 2**24 // WIDTH
IMAGE_SHAPE = (32, 8, 128, 128)  # 32 hidden channels.
#: The names of the autograd nodes of the row-block MLP and of the elementwise kernel.
MLP_NODE, ACTIVATION_NODE = "_RowBlockMLPBackward", "_ActivationBackward"
parametrize_architectures = pytest.mark.parametrize(
    "architecture", ["mlp", "layers", "conv", "padded conv"]
)


class Layers(nn.ModuleList):
    """Calls each child in turn. It is not a Sequential, so it recomputes with no fused MLP."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def create_models(architecture, **options):
    """Return (baseline, fused) with equal parameters."""
    torch.manual_seed(0)
    if "conv" in architecture:
        conv_options = {
            "padding": 1,
            "padding_mode": "zeros" if architecture == "conv" else "reflect",
        }
        convs = [
            nn.Conv2d(i, o, 3, **conv_options) for i, o in [(8, 32), (32, 32), (32, 32), (32, 8)]
        ]
        baseline = nn.Sequential(
            convs[0], nn.ELU(), convs[1], nn.ELU(), convs[2], nn.ELU(), convs[3]
        )
    else:
        layers = [nn.Linear(32, WIDTH), nn.ELU(), nn.Linear(WIDTH, WIDTH), nn.ELU()]
        layers += [nn.Linear(WIDTH, WIDTH), nn.ELU(), nn.Linear(WIDTH, 8)]
        baseline = nn.Sequential(*layers) if architecture == "mlp" else Layers(layers)
    fused = copy.deepcopy(baseline.to(DEVICE))
    ek.fuse(fused, **options)
    return baseline, fused


def create_input(architecture, seed=0, scale=1):
    shape = IMAGE_SHAPE if "conv" in architecture else (ROW_COUNT, 32)
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return torch.randn(shape[0] * scale, *shape[1:], device=DEVICE, generator=generator)


def compute_loss(y):
    return (y.float() - 0.5).square().mean()


def run_step(model, x, forward=None):
    """Return the output, then the gradient of each parameter."""
    y = (forward or model)(x)
    return [y.detach().clone(), *torch.autograd.grad(compute_loss(y), [*model.parameters()])]


def assert_all_close(actual, expected, tolerance=2e-4):
    """Compare each pair by the L2 norm of the difference, relative to the norm of `expected`."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert (a.dtype, a.shape) == (e.dtype, e.shape), f"tensor {index}"
        error = ((a.double() - e.double()).norm() / e.double().norm()).item()
        assert error <= tolerance, f"tensor {index}: relative error {error:.3g} > {tolerance}"


def list_nodes(y):
    nodes, stack = [], [y.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.append(node)
            stack += [edge for edge, _ in node.next_functions]
    return nodes


def assert_runs_kernels(y):
    names = {type(node).__name__ for node in list_nodes(y)}
    assert names & {MLP_NODE, ACTIVATION_NODE}, "the input is below the thresholds"


def measure_peak_bytes(model, x):
    run_step(model, x)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    run_step(model, x)
    return torch.cuda.max_memory_allocated() - initial_bytes


@pytest.fixture(autouse=True)
def disable_tf32():
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    previous = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    yield
    matmul.allow_tf32, cudnn.allow_tf32 = previous
    gc.enable()
    torch.cuda.empty_cache()  # The other test processes share the device.


@parametrize_architectures
def test_fused_path_runs_and_matches_baseline(architecture):
    baseline, fused = create_models(architecture)
    x = create_input(architecture)
    nodes = list_nodes(fused(x))
    expected_node = MLP_NODE if architecture == "mlp" else ACTIVATION_NODE
    assert expected_node in [type(node).__name__ for node in nodes]
    if architecture != "mlp":
        names = "_raw_saved_mat1", "_raw_saved_input"
        slots = [getattr(node, name) for node in nodes for name in names if hasattr(node, name)]
        assert any(slot.unpack_hook for slot in slots), "no saved output was replaced"
    assert_all_close(run_step(fused, x), run_step(baseline, x))
    with torch.inference_mode():
        assert_all_close([fused(x)], [baseline(x)])


@parametrize_architectures
def test_cuda_graph_replays_training_step(architecture):
    results = []
    for model in create_models(architecture):
        optimizer, static_x = torch.optim.SGD(model.parameters(), 0.05), create_input(architecture)

        def train_step(model=model, optimizer=optimizer, static_x=static_x):
            optimizer.zero_grad()
            loss = compute_loss(model(static_x))
            loss.backward()
            optimizer.step()
            return loss.detach()

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            train_step(), train_step()
        torch.cuda.current_stream().wait_stream(stream)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss = train_step()
        for seed in (1, 2, 3):
            static_x.copy_(create_input(architecture, seed) * seed)
            graph.replay()
        results.append([loss.clone(), *(p.grad.clone() for p in model.parameters())])
    assert_all_close(results[1], results[0], 1e-3)


@parametrize_architectures
def test_make_graphed_callables(architecture):
    baseline, fused = create_models(architecture)
    graphed = torch.cuda.make_graphed_callables(fused, (create_input(architecture),))
    for seed in (1, 2):
        x = create_input(architecture, seed) * seed
        assert_all_close(run_step(graphed, x), run_step(baseline, x))


def test_compile_reduce_overhead():
    baseline, fused = create_models("layers")
    for module in fused:  # A shallow MLP would compile as the baseline does, with no recomputation.
        vars(module).pop("_elukit_keeps_compiled_output", None)
    with torch._inductor.config.patch(compile_threads=1):
        compiled = torch.compile(fused, fullgraph=True, dynamic=False, mode="reduce-overhead")
        for seed in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            x = create_input("layers", seed)
            assert_all_close(run_step(fused, x, compiled), run_step(baseline, x))


@parametrize_architectures
def test_side_stream_with_delayed_input(architecture):
    baseline, fused = create_models(architecture)
    source = create_input(architecture)
    expected, x, stream = run_step(baseline, source), torch.zeros_like(source), torch.cuda.Stream()
    run_step(fused, source)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A launch on another stream would read the zeros.
        actual = run_step(fused, x.copy_(source))
    torch.cuda.synchronize()
    assert_all_close(actual, expected)


@pytest.mark.parametrize("create_graph", [False, True])
def test_output_saved_on_two_streams(create_graph):
    """Two operators on different streams save one activation output, and both recompute it."""
    results = []
    for model in create_models("layers"):
        main, streams = torch.cuda.current_stream(), [torch.cuda.Stream(), torch.cuda.Stream()]
        y, branches = model[1](model[0](create_input("layers", 7))), []
        weights = [model[2].weight, model[4].weight]
        for stream, weight in zip(streams, weights, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                branches.append(y @ weight)
        branches[1].register_hook(lambda _: torch.cuda._sleep(2 * 10**8))
        torch.cuda.synchronize()  # `record_stream` would keep y.
        loss = compute_loss(model[3](branches[0] + branches[1]))
        del y
        grads = torch.autograd.grad(loss, weights, create_graph=create_graph)
        torch.cuda.synchronize()
        results.append([grad.detach().clone() for grad in grads])
    assert_all_close(results[1], results[0])


@parametrize_architectures
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_grad_scaler(architecture, dtype):
    results = []
    for is_fused, model in enumerate(create_models(architecture)):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**14)
        for seed in range(3):
            x = create_input(architecture, seed, scale=3)
            if seed == 1:
                x.view(-1)[5] = float("inf")  # The scaler must skip this step.
            optimizer.zero_grad()
            with torch.autocast(DEVICE, dtype):
                y = model(x)
            if is_fused:
                assert_runs_kernels(y)
            scaler.scale(compute_loss(y)).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append((scaler.get_scale(), [y.detach(), *(p.grad for p in model.parameters())]))
    assert results[1][0] == results[0][0] == 2.0**13
    assert_all_close(results[1][1], results[0][1], 3e-2)


@pytest.mark.parametrize("recompute", [True, False])
@parametrize_architectures
def test_step_does_not_synchronize(architecture, recompute):
    x = create_input(architecture)
    for model in create_models(architecture, recompute=recompute):
        run_step(model, x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_step(model, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@parametrize_architectures
def test_deterministic_algorithms_give_equal_bits(architecture):
    if "padded" in architecture:
        pytest.skip("reflection_pad2d_backward is not deterministic")
    baseline, fused = create_models(architecture)
    x = create_input(architecture)
    torch.use_deterministic_algorithms(True)  # This also fills `torch.empty` with NaN.
    try:
        first, second, expected = run_step(fused, x), run_step(fused, x), run_step(baseline, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_all_close(first, expected)


@pytest.mark.parametrize("architecture", ["layers", "conv"])
def test_recompute_option_gives_equal_bits(architecture):
    x = create_input(architecture)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        steps = [
            run_step(create_models(architecture, recompute=flag)[1], x) for flag in (True, False)
        ]
    assert all(map(torch.equal, *steps))


@pytest.mark.parametrize("shape", [(2**21 + 3, 1024), (3, 8, 2**27 + 16)], ids=["rows", "planes"])
def test_more_than_2_to_31_elements(shape):
    """Needs about 30 GB. The reference is computed in slices."""
    x = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).requires_grad_()
    bias = torch.randn(shape[1], device=DEVICE).requires_grad_()
    y = ek.elu(x, bias=bias, dim=1)
    dx, dbias = torch.autograd.grad(y, [x, bias], x.detach())
    x, y, expected_dbias = x.detach(), y.detach(), 0
    dim, sum_dims = (0, [0]) if len(shape) == 2 else (2, [0, 2])
    for x_part, y_part, dx_part in zip(*(t.chunk(32, dim) for t in (x, y, dx)), strict=True):
        z = x_part.float() + bias.detach().view(-1, *[1] * (len(shape) - 2))
        dz = x_part * torch.where(z > 0, 1.0, z.exp())
        assert torch.allclose(y_part.float(), F.elu(z), rtol=1e-2, atol=1e-5)
        assert torch.allclose(dx_part.float(), dz, rtol=1e-2, atol=1e-5)
        expected_dbias += dz.sum(sum_dims, dtype=torch.float64)
    assert_all_close([dbias], [expected_dbias.float()], 1e-3)
    del x, y, dx, x_part, y_part, dx_part, z, dz
    torch.cuda.empty_cache()


def test_channels_last():
    baseline, fused = (m.to(memory_format=torch.channels_last) for m in create_models("conv"))
    x = create_input("conv").contiguous(memory_format=torch.channels_last)
    actual, expected = run_step(fused, x), run_step(baseline, x)
    assert [t.stride() for t in actual] == [t.stride() for t in expected]
    assert_all_close(actual, expected)


@pytest.mark.parametrize("activation", [nn.PReLU, nn.ReLU, nn.Tanh])
def test_transposed_convolution_with_other_activations(activation):
    torch.manual_seed(0)
    baseline = nn.Sequential(
        nn.Conv2d(8, 32, 3, padding=1, padding_mode="reflect"),
        activation(),
        nn.ConvTranspose2d(32, 32, 3, padding=1, groups=2),
        activation(),
        nn.Conv2d(32, 8, 1),
    ).to(DEVICE)
    ek.fuse(fused := copy.deepcopy(baseline))
    x = create_input("conv", scale=2)
    assert_runs_kernels(fused(x))
    assert_all_close(run_step(fused, x), run_step(baseline, x), 1e-3)


@parametrize_architectures
def test_save_on_cpu(architecture):
    baseline, fused = create_models(architecture)
    x = create_input(architecture)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        actual = run_step(fused, x)
    assert_all_close(actual, run_step(baseline, x))


@parametrize_architectures
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(architecture, use_reentrant):
    results = []
    for model in create_models(architecture):
        x = create_input(architecture).requires_grad_()
        compute_loss(checkpoint(model, x, use_reentrant=use_reentrant)).backward()
        results.append([x.grad, *(p.grad for p in model.parameters())])
    assert_all_close(results[1], results[0])


@parametrize_architectures
def test_double_backward(architecture):
    results = []
    for model in create_models(architecture):
        x = create_input(architecture).requires_grad_()
        y = model(x)
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        loss = dx.square().mean() + compute_loss(y)
        results.append(torch.autograd.grad(loss, [*model.parameters()]))
    assert_all_close(results[1], results[0], 2e-3)


@pytest.mark.parametrize("architecture", ["mlp", "conv"])
def test_tf32_flags_apply(architecture):
    baseline, fused = create_models(architecture)
    x = create_input(architecture, scale=2)
    exact = run_step(fused, x)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    assert_runs_kernels(fused(x))
    actual = run_step(fused, x)
    assert not torch.equal(actual[0], exact[0]), "allow_tf32=True had no effect"
    assert_all_close(actual, run_step(baseline, x), 5e-3)


@parametrize_architectures
def test_threads_share_one_model(architecture):
    baseline, fused = create_models(architecture)
    inputs = [create_input(architecture, seed) for seed in range(4)]

    def run_on_new_stream(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            result = run_step(fused, x)
        torch.cuda.synchronize()
        return result

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(run_on_new_stream, inputs)]
    for x, actual in zip(inputs, results, strict=True):
        assert_all_close(actual, run_step(baseline, x))


def test_kernel_is_first_cuda_call_of_thread():
    x = create_input("layers", scale=8)
    run_kernel = ek.backend("triton")(ek.elu)
    expected, _ = F.elu(x), run_kernel(x)  # The allocator now has a free block for the thread.
    del _
    with ThreadPoolExecutor(1) as pool:
        assert_all_close([pool.submit(run_kernel, x).result()], [expected])


@parametrize_architectures
def test_steps_release_memory_without_gc(architecture):
    _, fused = create_models(architecture)
    x = create_input(architecture)
    run_step(fused, x)
    gc.collect(), gc.disable()
    initial_bytes = torch.cuda.memory_allocated()
    for _ in range(3):
        run_step(fused, x)
        fused(x)  # A graph that is dropped with no backward pass.
    assert torch.cuda.memory_allocated() == initial_bytes


@parametrize_architectures
def test_peak_memory_is_below_baseline(architecture):
    x = create_input(architecture, scale=4)
    baseline_bytes, fused_bytes = (
        measure_peak_bytes(model, x) for model in create_models(architecture)
    )
    assert fused_bytes < baseline_bytes


@pytest.mark.parametrize("index", [0, 1], ids=["baseline", "fused"])
def test_deleted_model_is_freed_without_gc(index):
    gc.disable()
    model = create_models("mlp")[index]
    run_step(model, create_input("mlp"))
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None


@parametrize_architectures
def test_recovers_from_out_of_memory(architecture):
    baseline, fused = create_models(architecture)
    x, large_x = create_input(architecture), create_input(architecture, scale=8)
    expected, peak_bytes = run_step(baseline, x), measure_peak_bytes(fused, large_x)
    gc.collect(), gc.disable(), torch.cuda.empty_cache()
    initial_bytes, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    reserved, failure_count = torch.cuda.memory_reserved(), 0
    try:
        for fraction in (0.2, 0.5, 0.7, 0.9):  # These fail at different points of the step.
            torch.cuda.set_per_process_memory_fraction((reserved + fraction * peak_bytes) / total)
            try:
                run_step(fused, large_x)
            except torch.OutOfMemoryError:
                failure_count += 1
            torch.cuda.empty_cache()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failure_count
    assert_all_close(run_step(fused, x), expected)
    assert torch.cuda.memory_allocated() <= initial_bytes + 2**20


def test_apertus_model_under_autocast():
    transformers = pytest.importorskip("transformers")
    config = transformers.ApertusConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=4096,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    baseline = transformers.ApertusForCausalLM(config).to(DEVICE, torch.float32)
    ek.fuse(fused := copy.deepcopy(baseline))
    tokens = torch.randint(64, (16, 256), device=DEVICE)
    for is_enabled, tolerance in (False, 2e-3), (True, 0.1):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_enabled):
            steps = [run_step(m, tokens, lambda x, m=m: m(x).logits) for m in (fused, baseline)]
        assert_all_close(
            *([s[0], torch.cat([g.flatten() for g in s[1:]])] for s in steps), tolerance
        )


@parametrize_architectures
def test_a_captured_step_saves_the_same_memory(architecture):
    _, fused = create_models(architecture)
    x, stream, graph = (
        create_input(architecture, scale=4),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        eager_bytes = measure_peak_bytes(fused, x)
    with torch.cuda.graph(graph, stream=stream):
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        run_step(fused, x)
    assert torch.cuda.max_memory_allocated() - initial_bytes < 1.05 * eager_bytes


def test_record_stream_protects_an_output_that_could_be_freed():
    _, fused = create_models("layers")
    stream, y = torch.cuda.Stream(), fused[1](fused[0](create_input("layers")))
    expected = y.detach().clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        actual = y.detach().clone()
    y.detach().record_stream(stream)
    del y
    reused = [torch.zeros_like(expected) for _ in range(4)]
    torch.cuda.synchronize()
    assert reused and torch.equal(actual, expected)


@pytest.mark.parametrize("index", [0, 1], ids=["input", "output"])
@pytest.mark.parametrize("is_early", [True, False])
def test_an_untracked_write_gives_the_baseline_gradient(index, is_early):
    gradients = []
    for model in create_models("layers"):
        z = model[0](create_input("layers"))
        y = model[1](z)
        alias = (z, y)[index].data
        if is_early:
            alias.mul_(2)
        loss = compute_loss(model[3](model[2](y)))
        del z, y
        if not is_early:
            alias.mul_(2)
        del alias
        gradients.append(torch.autograd.grad(loss, [model[0].weight, model[2].weight]))
    assert_all_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_weight_gradient_accumulates_in_float32(dtype):
    baseline, fused = create_models("mlp")
    x = create_input("mlp", scale=8) + 1  # Two row blocks.
    cotangent = torch.ones(len(x), 8, device=DEVICE)
    cotangent[len(x) // 2 :] *= -1  # Only the partial sums are large.
    expected = torch.autograd.grad(baseline(x), baseline[0].weight, cotangent)[0]
    errors = []
    for model in (baseline, fused):
        with torch.autocast(DEVICE, dtype):
            y = model(x)
        actual = torch.autograd.grad(y, model[0].weight, cotangent.to(dtype))[0]
        errors.append((actual - expected).norm())
    assert type(y.grad_fn).__name__ == MLP_NODE
    assert errors[1] <= 2 * errors[0]
