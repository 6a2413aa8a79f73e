"""Tools that inspect or transform a model treat a fused model as they treat the baseline."""

import copy

import pytest
import torch
from dispatch_overrides import enable_convolution_bias_fusion
from fusing import (
    CustomForwardMLP,
    assert_models_close,
    create_convolution_stack,
    create_mlp,
    create_model_pair,
)
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import elukit.torch as ek

pytestmark = [
    pytest.mark.usefixtures("large"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
parametrize_models = pytest.mark.parametrize(
    "create_model", [create_mlp, CustomForwardMLP, create_convolution_stack]
)


def assert_same_tool_output(run_tool, create_model=create_mlp):
    baseline, fused, _ = create_model_pair(create_model)
    x = 3 * torch.randn(5, 6)
    assert_close(run_tool(fused, x), run_tool(baseline, x))


@pytest.mark.parametrize("method", ["DeepLift", "IntegratedGradients"])
def test_captum(method):
    attribution = getattr(pytest.importorskip("captum.attr"), method)
    assert_same_tool_output(lambda model, x: attribution(model).attribute(x, target=0))


def test_eager_quantization():
    quantization = pytest.importorskip("torch.ao.quantization")

    def run_tool(model, x):
        model.eval().qconfig = quantization.get_default_qconfig()
        observed = quantization.prepare(model)
        observed(x)
        return quantization.convert(observed)(x)

    assert_same_tool_output(
        run_tool,
        lambda: nn.Sequential(quantization.QuantStub(), *create_mlp(), quantization.DeQuantStub()),
    )


def test_fx_quantization():
    quantization = pytest.importorskip("torch.ao.quantization")
    fx = pytest.importorskip("torch.ao.quantization.quantize_fx")

    def run_tool(model, x):
        observed = fx.prepare_fx(model.eval(), quantization.get_default_qconfig_mapping(), (x,))
        observed(x)
        converted = fx.convert_fx(observed)
        assert isinstance(converted.get_submodule("1"), torch.ao.nn.quantized.ELU)
        return converted(x)

    assert_same_tool_output(run_tool)


def test_per_sample_gradients_by_expanded_weights():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    def run_tool(model, x):
        call_for_per_sample_grads(model)(x).sum().backward()
        return [parameter.grad_sample for parameter in model.parameters()]

    assert_same_tool_output(run_tool)


@parametrize_models
def test_functional_call_and_per_sample_gradients(create_model):
    def run_tool(model, x):
        def compute_loss(parameters, row):
            return torch.func.functional_call(model, parameters, row[None]).sum()

        parameters = {name: 2 * p for name, p in model.named_parameters()}
        gradients = torch.vmap(torch.func.grad(compute_loss), (None, 0))(parameters, x)
        return gradients, compute_loss(parameters, x[0])

    assert_same_tool_output(run_tool, create_model)


@parametrize_models
def test_fx_traces_the_same_graph(create_model):
    baseline, fused, _ = create_model_pair(create_model)
    traced = torch.fx.symbolic_trace(fused)
    assert traced.code == torch.fx.symbolic_trace(baseline).code
    assert_models_close(baseline, traced)


@parametrize_models
def test_dynamo_captures_the_same_graph_if_nothing_is_recomputed(create_model):
    baseline, fused, _ = create_model_pair(
        create_model, recompute=create_model is create_mlp
    )  # Too shallow to recompute.
    graphs = []

    def record_graph(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return graph

    torch.compiler.reset()
    assert_models_close(
        *(torch.compile(m, backend=record_graph, fullgraph=True) for m in (baseline, fused))
    )
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("create_model", [nn.ELU, create_mlp, create_convolution_stack])
@pytest.mark.parametrize("is_inplace", [False, True])
def test_separately_compiled_blocks_compile_as_often_as_the_baseline(create_model, is_inplace):
    def count_compilations(model):
        torch.compiler.reset()
        counter = CompileCounter()
        for block in (copy.deepcopy(model) for _ in range(3)):
            if is_inplace:
                block.compile(backend=counter)
            (block if is_inplace else torch.compile(block, backend=counter))(torch.ones(5, 6))
        return counter.frame_count

    baseline, fused, _ = create_model_pair(create_model)
    assert count_compilations(fused) == count_compilations(baseline)


def test_a_graph_break_inside_a_sequential_gives_the_baselines_graphs():
    class GraphBreak(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.sin()

    def count_frames_and_operators(model):
        torch.compiler.reset()
        counter = CompileCounter()
        torch.compile(model, backend=counter)(torch.ones(5, 6))
        return counter.frame_count, counter.op_count

    with enable_convolution_bias_fusion():
        baseline, fused, _ = create_model_pair(
            lambda: create_convolution_stack().append(GraphBreak()).append(nn.ELU())
        )
        assert count_frames_and_operators(fused) == count_frames_and_operators(baseline) != (0, 0)


def test_a_model_that_was_compiled_first_can_be_fused():
    torch.compiler.reset()
    baseline, model = create_model_pair()[0], create_model_pair()[0]
    compiled = torch.compile(model, backend="aot_eager")
    assert_models_close(baseline, compiled)
    assert len(ek.fuse(compiled)) == 2
    assert_models_close(baseline, compiled)


def test_compiled_autograd_follows_an_eager_forward_pass():
    def run_tool(model, x):
        torch.compiler.reset()
        loss = model(x).square().sum()
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: loss.backward(), backend="aot_eager")()
        return [parameter.grad for parameter in model.parameters()]

    assert_same_tool_output(run_tool, create_convolution_stack)
