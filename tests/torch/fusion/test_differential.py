"""Random small models, in random execution modes, give the baseline's values and gradients."""

import copy
import random
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from dispatch_overrides import (
    enable_convolution_bias_fusion,
    force_two_row_blocks,
    override_thresholds,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import elukit.torch as ek

#: Inputs are (batch, WIDTH, WIDTH), so that a Linear and a Conv1d can follow each other.
WIDTH = 4


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class FunctionalActivation(nn.Module):
    """Calls a native activation function, or elukit's after `enable_elukit`."""

    def __init__(self, name, has_bias, has_residual):
        super().__init__()
        self.name, self.has_residual, self.uses_elukit = name, has_residual, False
        self.bias = nn.Parameter(torch.randn(WIDTH)) if has_bias else None

    def forward(self, x):
        residual = x.flip(-1) if self.has_residual else None
        if self.uses_elukit:
            return getattr(ek, self.name)(x, bias=self.bias, residual=residual)
        z = x if self.bias is None else x + self.bias
        return getattr(F, self.name)(z if residual is None else z + residual)


def sample_activation(rng):
    inplace = rng.random() < 0.3
    return rng.choice(
        [
            lambda: nn.ELU(rng.choice([1.0, 0.3]), inplace),
            lambda: nn.SELU(inplace),
            lambda: nn.CELU(rng.choice([0.1, 2.0]), inplace),
            lambda: nn.LeakyReLU(0.2, inplace),
            lambda: nn.PReLU(rng.choice([1, WIDTH])),
            lambda: rng.choice([nn.ReLU, nn.SiLU])(inplace),
            nn.Tanh,
            lambda: FunctionalActivation(
                rng.choice(["elu", "selu", "leaky_relu", "relu", "silu"]), *rng.choices([0, 1], k=2)
            ),
        ]
    )()


def sample_model(rng):
    blocks, shared = [], sample_activation(rng)
    for _ in range(rng.randint(1, 3)):
        create_layer = rng.choice([nn.Linear, partial(nn.Conv1d, kernel_size=3, padding=1)])
        pair = (
            create_layer(WIDTH, WIDTH, bias=rng.random() < 0.8),
            rng.choice([shared, sample_activation(rng)]),
        )
        blocks += rng.choice([pair, [nn.Sequential(*pair)], [Residual(*pair)]])
    return nn.Sequential(*blocks)


def sample_deep_model(rng):
    """Return sequences of Linear layers and padded convolutions, with some parameters frozen."""
    layers = []
    for _ in range(rng.randint(3, 5)):
        mode = rng.choice(["zeros", "reflect", "replicate", "circular"])
        convolution = partial(nn.Conv1d, kernel_size=3, padding=1, padding_mode=mode)
        layer = rng.choice([nn.Linear, nn.Linear, convolution])(
            WIDTH, WIDTH, bias=rng.random() < 0.8
        )
        for parameter in layer.parameters():
            parameter.requires_grad_(rng.random() < 0.8)
        layers += [layer, rng.choice([nn.ELU(), nn.SiLU(), sample_activation(rng)])]
    return nn.Sequential(*layers[: rng.choice([-1, None])])


def enable_elukit(model):
    ek.fuse(model)
    for module in model.modules():
        if isinstance(module, FunctionalActivation):
            module.uses_elukit = True
    return model


class PassthroughMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def register_hooks(model):
    stack = ExitStack()
    for module in model.modules():
        stack.enter_context(module.register_forward_hook(lambda *_: None))
    return stack


def call_with_selective_checkpoint(model, x):
    saved_operators = [torch.ops.aten.addmm.default, torch.ops.aten.convolution.default]
    contexts = partial(create_selective_checkpoint_contexts, saved_operators)

    def call_block(x):
        with torch.no_grad():
            target = model(x.flip(0))
        return model(x) * target

    return checkpoint(call_block, x, use_reentrant=False, context_fn=contexts)


def compute_input_gradient(model, x):
    (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return gradient


def call_compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)(x)


def call_compiled_with_checkpoint(model, x):
    def call_block(x):
        torch._dynamo.graph_break()
        return model(x)

    def run_step(x):
        (y := checkpoint(call_block, x, use_reentrant=False)).sum().backward()
        return y.detach()

    torch.compiler.reset()
    return torch.compile(run_step, backend="aot_eager")(x)


def call_in_inference_mode(model, x):
    with torch.inference_mode():
        return model(x)


#: Ways to call a model. The last two take a second each, and have lower weights.
PROGRAMS = {
    "eager": lambda model, x: model(x),
    "inference": call_in_inference_mode,
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": partial(checkpoint, use_reentrant=True),
    "selective checkpoint": call_with_selective_checkpoint,
    "double backward": compute_input_gradient,
    "vmap": lambda model, x: torch.vmap(model)(torch.stack([x, -x])),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.flip(0),))[1],
    "vjp": lambda model, x: torch.func.vjp(model, x)[1](x.flip(0))[0],
    "compiled": call_compiled,
    "compiled around a checkpoint": call_compiled_with_checkpoint,
}
PROGRAM_WEIGHTS = [2, 1, 6, 1, 2, 2, 1, 1, 1, 0.15, 0.35]
DERIVATIVE_PROGRAMS = ("double backward", "jvp", "vjp")
#: Context managers. Each pass samples its own, so the two runs of a checkpoint may differ.
CONTEXTS = {
    "none": lambda model: nullcontext(),
    "module hooks": register_hooks,
    "dispatch mode": lambda model: PassthroughMode(),
    "saved-tensor hooks": lambda model: torch.autograd.graph.save_on_cpu(),
    "default device": lambda model: torch.device("cpu"),
}


def compute_output_and_gradients(model, x, program, contexts, sizes):
    x = x.clone().requires_grad_()
    with override_thresholds(sizes[0]), CONTEXTS[contexts[0]](model):
        y = PROGRAMS[program](model, x)
    with override_thresholds(sizes[1]), CONTEXTS[contexts[1]](model):
        if y.requires_grad:
            y.sin().sum().backward()
    return [y.detach(), *(t.grad for t in (x, *model.parameters()))]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n % 2)) for n in range(450)]
)
def test_values_and_gradients_match_the_baseline(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    [program] = rng.choices(list(PROGRAMS), PROGRAM_WEIGHTS)
    contexts = rng.choices(list(CONTEXTS), [4, 2, 2, 1, 1], k=2)
    sizes, dtype = rng.choices(["small", "large"], [1, 2], k=2), torch.float64
    if "compiled" in program:
        contexts = ["none"] * 2
    if program == "selective checkpoint":
        sizes = sizes[:1] * 2  # Both runs must call the same operators.
    create_model = sample_model if seed < 300 else sample_deep_model
    baseline, x = create_model(rng).to(dtype), torch.randn(3, WIDTH, WIDTH, dtype=dtype)
    with override_thresholds("large"):
        fused = enable_elukit(copy.deepcopy(baseline))

    try:
        expected = compute_output_and_gradients(baseline, x, program, contexts, sizes)
    except RuntimeError as error:
        pytest.skip(f"the baseline raises: {str(error)[:60]}")
    bias_fusion = enable_convolution_bias_fusion() if rng.random() < 0.5 else nullcontext()
    with bias_fusion, force_two_row_blocks():
        actual = compute_output_and_gradients(fused, x, program, contexts, sizes)
    # torch's derivatives of CELU and SELU round their constants to float32.
    is_rounded = (
        any(isinstance(m, nn.CELU) for m in baseline.modules()) or program in DERIVATIVE_PROGRAMS
    )
    tolerance = 2e-6 if is_rounded else 1e-11
    torch.testing.assert_close(
        actual,
        expected,
        rtol=tolerance,
        atol=tolerance,
        msg=f"{program} {contexts} {sizes} {baseline}",
    )
