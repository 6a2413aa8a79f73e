"""A fused model keeps an activation's input, and recomputes its output in the backward pass."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from dispatch_overrides import override_thresholds, record_kernel_calls
from fusing import assert_models_close, create_model_pair, measure_peak_bytes
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import elukit.torch as ek

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
large = pytest.mark.usefixtures("large")
SHAPE = (2, 4, 6)


class TwoLayerNet(nn.Module):
    """Not a Sequential. `transform(z, y)` of the first activation is the input of `down`."""

    def __init__(self, transform=lambda z, y: y, activation=nn.ELU):
        super().__init__()
        self.up, self.down = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)
        self.first, self.second, self.transform = activation(), nn.ELU(), transform

    def forward(self, x):
        z = self.up(x)
        consumed = self.transform(z, self.first(z))
        self.storage_reference = weakref.ref(consumed.untyped_storage())
        return self.second(self.down(consumed))

    def __getstate__(self):
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name != "storage_reference"
        }


def is_freed(model, x=None):
    """Return whether the convolution's input is freed while the graph is alive."""
    y = model(torch.randn(SHAPE) if x is None else x)
    return y.requires_grad and model.storage_reference() is None


def create_pad(*amounts, **options):
    return lambda z, y: F.pad(y, amounts, **options)


READERS = {
    "identity": lambda z, y: y,
    "a slice": lambda z, y: y[:, :, 1:],
    "a transpose": lambda z, y: y.view(2, 6, 4).transpose(1, 2),
    "zeros": create_pad(2, 1),
    "a constant": create_pad(0, 3, value=7.5),
    "no padding": create_pad(0, 0),
    "a reflection": create_pad(3, 2, mode="reflect"),
    "a replication": create_pad(1, 0, mode="replicate"),
    "three padded dimensions": create_pad(1, 2, 0, 0, 1, 1, value=-1.0),
    "a slice of a reflection": lambda z, y: F.pad(y, (2, 2), mode="reflect")[..., :-1],
}


@large
@pytest.mark.parametrize("transform", READERS.values(), ids=READERS)
def test_the_output_is_freed_and_the_gradients_are_bitwise_equal(transform):
    baseline, fused, _ = create_model_pair(lambda: TwoLayerNet(transform))
    _, without_recomputation, _ = create_model_pair(lambda: TwoLayerNet(transform), recompute=False)
    assert [is_freed(model) for model in (baseline, without_recomputation, fused)] == [
        False,
        False,
        True,
    ]
    assert_models_close(without_recomputation, fused, torch.randn(SHAPE), rtol=0, atol=0)
    assert_models_close(baseline, fused, torch.randn(SHAPE))


@large
@pytest.mark.parametrize(
    ("activation", "dtype"),
    [
        (nn.SiLU, torch.bfloat16),
        (nn.GELU, torch.float64),
        (nn.PReLU, torch.bfloat16),
        (ek.SELU, torch.float64),
        (ek.XIELU, torch.float64),
        (ek.PELU, torch.float64),
        (lambda: ek.BiasELU(4, dim=1), torch.bfloat16),
    ],
)
def test_each_activation_class_is_recomputed(activation, dtype):
    _, fused, _ = create_model_pair(lambda: TwoLayerNet(activation=activation).to(dtype))
    _, without_recomputation, _ = create_model_pair(
        lambda: TwoLayerNet(activation=activation).to(dtype), recompute=False
    )
    x = torch.randn(SHAPE, dtype=dtype)
    assert is_freed(fused, x)
    assert_models_close(without_recomputation, fused, x, rtol=0, atol=0)


@large
def test_triton_backend():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    baseline, fused, _ = create_model_pair(
        lambda: TwoLayerNet(READERS["a reflection"]).to(device, torch.float64)
    )
    x = torch.randn(SHAPE, device=device, dtype=torch.float64)
    with ek.backend("triton"):
        assert is_freed(fused, x)
        assert_models_close(baseline, fused, x)


def replace_data(y):
    y.data = y.data.sign()


def write_under_no_grad(y):
    with torch.no_grad():
        y.mul_(2)


WRITES = {
    "in place": lambda y: y.mul_(2),
    "under no_grad": write_under_no_grad,
    "through detach": lambda y: y.detach().add_(1),
    "new data": replace_data,
    "rounded data": lambda y: y.data.round_(),
    "negated data": lambda y: y.data.neg_(),
    "reordered data": lambda y: y.data.copy_(y.data.flip(0)),
    "a doubled column": lambda y: y.data[..., 5].mul_(2),
    "a negated column": lambda y: y.data[..., 5].neg_(),
    "one element": lambda y: y.data[1, 2, 3].add_(1e-3),
    "through NumPy": lambda y: y.detach().numpy().__imul__(3),
}


@large
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("pad", [None, "before", "after"])
def test_an_output_that_was_written_to_is_kept(write, pad):
    def transform(z, y):
        y = F.pad(y, (1, 1)) if pad == "before" else y
        write(y)
        return F.pad(y, (1, 1)) if pad == "after" else y

    baseline, fused, _ = create_model_pair(lambda: TwoLayerNet(transform))
    assert_models_close(baseline, fused, torch.randn(SHAPE), rtol=1e-5, atol=1e-5)


ALIASES = {
    "identity": lambda t: t,
    "data": lambda t: t.data,
    "a view": lambda t: t.view(-1),
    "a view's data": lambda t: t.view(-1).data,
    "NumPy": lambda t: torch.from_numpy(t.detach().numpy()),
    "DLPack": lambda t: torch.from_dlpack(t.detach()),
}


@large
@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
@pytest.mark.parametrize("index", [0, 1], ids=["input", "output"])
@pytest.mark.parametrize("reader", ["identity", "a transpose", "a reflection"])
def test_an_untracked_write_after_the_forward_pass_gives_the_baselines_gradient(
    alias, index, reader
):
    def compute_gradients(is_fused):
        def transform(*tensors):
            aliases.append(alias(tensors[index]))
            return READERS[reader](*tensors)

        aliases = []
        model = create_model_pair(lambda: TwoLayerNet(transform))[is_fused]
        loss = model(torch.randn(SHAPE)).sum()
        aliases.pop().data.mul_(2)
        return torch.autograd.grad(loss, [*model.parameters()])

    assert_close(compute_gradients(True), compute_gradients(False), rtol=1e-5, atol=1e-5)


@large
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_output_is_freed_once_the_program_drops_it_and_its_input(order):
    references = {}
    _, fused, _ = create_model_pair(
        lambda: TwoLayerNet(lambda z, y: references.update({0: z, 1: y}) or y)
    )
    loss = fused(torch.randn(SHAPE)).sum()
    for index in order:
        assert fused.storage_reference() is not None
        del references[index]
    assert fused.storage_reference() is None and loss.requires_grad


@large
def test_a_write_between_two_activations_of_one_input_is_detected():
    def transform(z, y):
        z.data.mul_(2)
        return y * model.first(z)

    gradients = []
    for model in create_model_pair(lambda: TwoLayerNet(transform))[:2]:
        gradients.append(torch.autograd.grad(model(torch.ones(SHAPE)).sum(), [*model.parameters()]))
    assert_close(*gradients)


@large
def test_an_input_that_was_saved_before_a_tracked_write_still_raises():
    ek.fuse(activation := nn.ELU())
    z = nn.Linear(6, 6)(torch.randn(3, 6))
    earlier_consumer = z.sin()
    loss = activation(activation(z.add_(1)) * earlier_consumer).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.activation = nn.Linear(6, 6), nn.Linear(6, 6), nn.ELU()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


BLOCKS = {
    "a view of the output": lambda m, x: m.activation(m.b(m.a(x.flatten(0, 1)))).view(x.shape),
    "two activations": lambda m, x: m.b(m.activation(z := m.a(x))) + m.b(m.activation(z)),
    "a residual in place": lambda m, x: m.b(m.activation(x)).add_(m.a(x)),
    "a padded input": lambda m, x: m.b(m.activation(F.pad(m.a(x)[..., 1:], (1, 0)))),
    "a gate": lambda m, x: m.b(m.activation((p := m.a(x).chunk(2))[0]) * p[1]).repeat(2, 1, 1),
}


@large
@pytest.mark.parametrize("function", BLOCKS.values(), ids=BLOCKS)
def test_outputs_are_freed_in_common_blocks(function):
    baseline, fused, _ = create_model_pair(
        lambda: nn.Sequential(*[Block(function) for _ in range(6)])
    )
    outputs = []
    for block in fused:
        block.activation.register_forward_hook(
            lambda _, __, y: outputs.append(weakref.ref(y.untyped_storage()))
        )
    y = fused(torch.randn(SHAPE, requires_grad=True) * 1)
    assert [output() for output in outputs[: len(outputs) // 2]] == [None] * (len(outputs) // 2)
    assert y.requires_grad
    assert_models_close(baseline, fused, torch.randn(SHAPE), rtol=1e-4, atol=1e-4)


def run_two_layers(is_fused, on_input=id, on_output=id):
    """Return the loss, the weights, z and y. Call `on_input(z)` and `on_output(y)` on creation."""
    layers = nn.Linear, nn.ELU, nn.Linear, nn.ELU
    models = create_model_pair(
        lambda: nn.ModuleList(m(6, 6) if m is nn.Linear else m() for m in layers)
    )
    up, first, down, second = models[is_fused]
    on_input(z := up(torch.linspace(-2, 2, 36).view(6, 6)))
    on_output(y := first(z))
    return second(down(y)).sum(), [up.weight, down.weight], {"input": z, "output": y}


@large
def test_an_output_whose_layout_was_replaced_is_kept():
    def compute_gradients(is_fused):
        loss, weights, tensors = run_two_layers(is_fused, on_output=transpose_data)
        tensors.clear()
        return torch.autograd.grad(loss, weights)

    def transpose_data(y):
        y.data = y.data.t()

    assert_close(compute_gradients(True), compute_gradients(False))


@large
@pytest.mark.parametrize("name", ["input", "output"])
def test_data_that_is_replaced_late_is_used_or_raises(name):
    gradients = []
    for is_fused in (False, True):
        loss, weights, tensors = run_two_layers(is_fused)
        tensors[name].data = 2 * tensors[name].data
        gradients.append(torch.autograd.grad(loss, weights, retain_graph=True))
    assert_close(*gradients)
    tensors.clear()
    with pytest.raises(RuntimeError, match="was replaced"):
        loss.backward()


@large
@pytest.mark.parametrize("callback_name", ["on_input", "on_output"])
@pytest.mark.parametrize("export", [torch.from_dlpack, torch.Tensor.untyped_storage])
def test_a_write_through_an_earlier_pointer_gives_the_baselines_gradient(callback_name, export):
    def compute_gradients(is_fused):
        aliases = []
        hook = {callback_name: lambda tensor: aliases.append(export(tensor.detach()))}
        loss, weights, tensors = run_two_layers(is_fused, **hook)
        tensors.clear()
        aliases.pop().fill_(0)
        return torch.autograd.grad(loss, weights)

    assert_close(compute_gradients(True), compute_gradients(False))


@large
def test_a_marked_storage_can_be_resized():
    expected = torch.autograd.grad(*run_two_layers(False)[:2])
    loss, weights, tensors = run_two_layers(True)
    for tensor in tensors.values():  # This offloads the tensor, and restores it.
        values = tensor.detach().clone()
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(values.nbytes)
        tensor.data.copy_(values)
    assert_close(torch.autograd.grad(loss, weights), expected)

    _, fused, _ = create_model_pair(lambda: nn.Sequential(nn.Linear(6, 6), nn.ELU()))
    buffer = fused(torch.randn(6, 6)).detach()
    assert torch.ones(2**16, out=buffer.resize_(0)).sum() == 2**16


class PaddedNet(nn.Module):
    """The pad is a module, so its result is marked at once. `write` is then called on it."""

    def __init__(self, write):
        super().__init__()
        self.up, self.pad, self.down = nn.Conv1d(4, 4, 1), nn.ReflectionPad1d(2), nn.Conv1d(4, 4, 3)
        self.activation, self.write = nn.ELU(), write

    def forward(self, x):
        padded = self.pad(self.activation(self.up(x)))
        self.write(padded)
        self.storage_reference = weakref.ref(padded.untyped_storage())
        return self.activation(self.down(padded))


@large
@pytest.mark.parametrize("name", ["none", *WRITES])
def test_a_padding_module_needs_no_comparison(name, monkeypatch):
    monkeypatch.setattr("elukit.torch.fusion.recompute._mark_by_comparison", lambda *_: None)
    baseline, fused, _ = create_model_pair(lambda: PaddedNet(WRITES.get(name, id)))
    x = torch.randn(2, 4, 4096)
    assert is_freed(fused, x) == (name == "none")
    assert_models_close(baseline, fused, x, rtol=1e-4, atol=1e-2)


@large
@pytest.mark.parametrize("name", ["encodec.EncodecConv1d", "mimi.MimiConv1d"])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_the_audio_codecs_need_no_comparison(name, is_hooked, monkeypatch):
    package, class_name = name.split(".")
    library = pytest.importorskip(f"transformers.models.{package}.modeling_{package}")
    monkeypatch.setattr("elukit.torch.fusion.recompute._mark_by_comparison", lambda *_: None)
    config = getattr(library, f"{package.capitalize()}Config")()
    layers = [getattr(library, class_name)(config, 4, 4, 3) for _ in range(2)]
    if is_hooked:  # A hook could write to the padded input before it is marked.
        layers[1].conv.register_forward_pre_hook(lambda *_: None)
    ek.fuse(model := nn.Sequential(layers[0], nn.ELU(), layers[1], nn.ELU()))
    loss = model(torch.randn(2, 4, 4096)).sum()
    with record_kernel_calls() as kernel_calls:
        loss.backward()
    assert len(kernel_calls) == 2 + (not is_hooked)


@large
def test_a_compiled_model_runs_with_saved_tensor_hooks_disabled():
    baseline, fused, _ = create_model_pair(lambda: create_deep_stack(nn.ELU))
    torch.compiler.reset()
    with torch.autograd.graph.disable_saved_tensors_hooks("disabled"):
        assert_models_close(baseline, torch.compile(fused, backend="eager"), torch.randn(2, 8, 5))


@large
def test_a_compiled_model_follows_the_users_selective_checkpoint_policy():
    operators = [torch.ops.aten.elu.default, torch.ops.aten.convolution.default]
    context_fn = partial(create_selective_checkpoint_contexts, operators)

    def count_saved_tensors(model):
        torch.compiler.reset()
        function = partial(checkpoint, model, use_reentrant=False, context_fn=context_fn)
        y = torch.compile(lambda x: function(x), backend="aot_eager", fullgraph=True)(x)
        return sum(tensor.shape == x.shape for tensor in y.grad_fn.saved_tensors)

    x = torch.randn(2, 8, 5)
    baseline, fused, _ = create_model_pair(lambda: create_deep_stack(nn.ELU))
    assert count_saved_tensors(fused) == count_saved_tensors(baseline)


@large
@pytest.mark.parametrize(
    "transform",
    [
        lambda z, y: torch.cat([part * z[..., :2] for part in y.chunk(3, -1)], -1),
        lambda z, y: y * z + y.sin() + y.cos(),
    ],
    ids=["small slices", "three readers"],
)
def test_an_output_with_many_readers_is_kept(transform):
    _, fused, _ = create_model_pair(lambda: TwoLayerNet(transform))
    loss = fused(torch.randn(SHAPE)).sum()
    with record_kernel_calls() as kernel_calls:
        loss.backward()
    assert len(kernel_calls) == 2


@large
def test_a_saved_tensor_keeps_its_attributes():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            y.scale = 3.0
            ctx.save_for_backward(y)
            return y * y.scale

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].scale

    baseline, fused, _ = create_model_pair(lambda: TwoLayerNet(lambda z, y: Scaled.apply(y)))
    assert_models_close(baseline, fused, torch.randn(SHAPE))


@large
def test_a_pad_that_crops_is_kept():
    baseline, fused, _ = create_model_pair(lambda: TwoLayerNet(create_pad(-1, 1)))
    assert_models_close(baseline, fused, torch.randn(SHAPE))


@large
@pytest.mark.parametrize("target_name", ["input", "output"])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_modified_saved_tensor_raises_where_the_baseline_does(target_name, is_early):
    up, down, x = nn.Linear(6, 6), nn.Linear(6, 6), torch.randn(SHAPE)
    ek.fuse(activation := nn.ELU())
    (expected,) = torch.autograd.grad(F.elu(down(F.elu(up(x)))).sum(), down.weight)
    y = activation(z := up(x))
    consumed, target = down(y), (z if target_name == "input" else y).detach()
    if is_early:
        target.mul_(2)
    loss = activation(consumed).sum()
    if not is_early:
        target.mul_(2)
    del y
    if target_name == "output":
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(loss, down.weight)
    else:
        assert_close(torch.autograd.grad(loss, down.weight)[0], expected)


@large
def test_a_referenced_output_is_not_recomputed():
    references = []
    _, fused, _ = create_model_pair(lambda: TwoLayerNet(lambda z, y: references.append(y) or y))
    loss = fused(torch.randn(SHAPE)).sum()
    with record_kernel_calls() as kernel_calls:
        loss.backward()
    assert len(kernel_calls) == 2


@large
def test_second_derivatives_retained_graphs_and_batched_gradients():
    _, fused, _ = create_model_pair(lambda: TwoLayerNet(READERS["a reflection"], nn.SiLU).double())
    names, weights = zip(*fused.named_parameters(), strict=True)

    def function(x, *weights):
        return torch.func.functional_call(fused, dict(zip(names, weights, strict=True)), (x,))

    inputs = torch.randn(1, 4, 5, dtype=torch.float64, requires_grad=True), *weights
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@large
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compiled_autograd():
    baseline, fused, _ = create_model_pair(lambda: TwoLayerNet(READERS["a reflection"]))
    x = torch.randn(SHAPE)
    baseline(x).sum().backward()
    loss = fused(x).sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        loss.backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (fused, baseline)))


@large
def test_autocast():
    baseline, fused, _ = create_model_pair(TwoLayerNet)
    with torch.autocast("cpu"):
        assert is_freed(fused)
        assert_models_close(baseline, fused, torch.randn(SHAPE), rtol=0.05, atol=0.05)


@large
def test_a_users_unpack_hook_receives_the_original_tensor():
    up, down, unpacked_tensors = nn.Linear(6, 6), nn.Linear(6, 6), []
    ek.fuse(activation := nn.ELU())
    y = activation(up(torch.randn(3, 6)))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t, lambda t: unpacked_tensors.append(t) or t
    ):
        consumed = down(y)
    activation(consumed).sum().backward()
    assert any(tensor is y for tensor in unpacked_tensors)


@large
def test_a_graph_is_freed_without_garbage_collection():
    references = []
    _, fused, _ = create_model_pair(
        lambda: TwoLayerNet(lambda z, y: references.append(weakref.ref(z.untyped_storage())) or y)
    )
    gc.disable()
    try:
        fused(torch.randn(SHAPE))
        assert references[0]() is None
        (loss := fused(torch.randn(SHAPE)).sum()).backward()
        assert loss.grad_fn is not None
        assert references[1]() is None
    finally:
        gc.enable()


def select_output(z, y):
    return y


@large
@pytest.mark.parametrize("recompute", [True, False])
def test_copies_keep_the_recompute_option_and_fuse_overrides_it(recompute):
    _, fused, _ = create_model_pair(lambda: TwoLayerNet(select_output), recompute=recompute)
    for copied in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert is_freed(copied) == recompute
    ek.fuse(fused, recompute=not recompute)
    assert is_freed(fused) != recompute
    ek.unfuse(fused)
    assert vars(fused.first).keys() == vars(nn.ELU()).keys()
    with pytest.raises(TypeError, match="recompute must be True or False"):
        ek.fuse(fused, recompute="no")


def create_deep_stack(activation, depth=3):
    layers = [m for _ in range(depth) for m in (nn.Conv1d(8, 8, 1), activation())]
    return nn.Sequential(*layers, nn.Conv1d(8, 1, 1))


def test_a_deep_stack_trains_in_less_memory_at_default_thresholds():
    baseline, fused, _ = create_model_pair(lambda: create_deep_stack(nn.ELU, depth=8))
    x = torch.randn(1, 8, 2**16)
    assert measure_peak_bytes(baseline, x) - measure_peak_bytes(fused, x) > 6.9 * x.nbytes


@pytest.mark.parametrize("activation", [nn.SiLU, ek.ELU])
def test_a_compiled_model_saves_one_tensor_per_layer(activation):
    def count_saved_tensors(model):
        sizes = []
        compiled = torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=True)
        compiled(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape), print):
            compiled(x)
        return sizes.count(x.shape)

    x = torch.randn(2, 8, 5)
    with override_thresholds("large"):
        baseline, fused, _ = create_model_pair(lambda: create_deep_stack(activation))
        torch.compiler.reset()  # Only once: the fused model must not reuse the baseline's graph.
        assert (count_saved_tensors(baseline), count_saved_tensors(fused)) == (7, 4)
        assert_models_close(baseline, torch.compile(fused, backend="aot_eager_decomp_partition"), x)
