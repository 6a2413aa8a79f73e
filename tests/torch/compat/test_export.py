"""torch.export, ONNX and TorchScript: native operators, and files that run without elukit."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import elukit.torch as ek

pytestmark = [
    pytest.mark.usefixtures("large"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
EXPORTERS = ["dynamo", *["traced", "scripted"] * HAS_TORCHSCRIPT]


def create_baseline():
    return nn.Sequential(
        nn.Conv1d(4, 4, 3, padding=1),
        nn.ELU(0.5, inplace=True),
        nn.ConvTranspose1d(4, 4, 1),
        nn.SELU(),
        nn.Flatten(),
        nn.Linear(24, 6),
        nn.CELU(0.5),
    ).eval()


def create_fused_copy(model):
    model = copy.deepcopy(model)
    assert {entry.status for entry in ek.fuse(model)} <= {"swapped", "fused"}
    return model


def create_model_with_every_layer():
    model = nn.Sequential(
        ek.BiasELU(6, 0.5),
        ek.ELU(),
        ek.BiasELU(4, learn_alpha=True, dim=1),
        ek.SELU(),
        ek.PELU(),
        ek.SELU(alpha=2.0, scale=0.5),
        ek.PELU(4, dim=1),
        ek.CELU(2.0),
        ek.PReLU(4),
        ek.LeakyReLU(0.9),
        ek.XIELU(),
        ek.AlphaDropout(),
        ek.FeatureAlphaDropout(var=2.0),
        ek.SelfNormalizingMLP(6, [5], 3, dropout=0.1),
    )
    for parameter in model[:-1].parameters():
        nn.init.uniform_(parameter, 0.5, 1.0)
    nn.init.constant_(model[6].a[:1], -1.0)
    return model.eval()


class EveryFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.row, self.column = nn.Parameter(torch.rand(6) + 0.5), nn.Parameter(torch.rand(4) + 0.5)

    def forward(self, x):
        row, column = self.row, self.column
        outputs = [
            ek.elu(x),
            ek.elu(x, 0.5, bias=row, residual=x),
            ek.elu(x, bias=column, dim=1),
            ek.elu(x * 1, 2.0, True, bias=row),
            ek.selu(x),
            ek.selu(x * 1, True, alpha=2.0),
            ek.celu(x, -3.0),
            ek.celu(x, 0.5, bias=column, dim=-2),
            ek.pelu(x, row, row * row),
            ek.prelu(x, column),
            ek.leaky_relu(x, 0.2, residual=x),
            ek.prelu(x * 1, row.detach(), True, dim=-1),
            ek.elu_plus_one(x, bias=row),
            ek.elu_plus_one(x * 1, inplace=True),
            ek.alpha_dropout(x, 0.5, False),
            ek.feature_alpha_dropout(x, 0.5, False),
        ]
        return torch.stack(outputs, 1)


MODELS = {
    "fused": lambda: create_fused_copy(create_baseline()),
    "modules": create_model_with_every_layer,
    "functions": lambda: EveryFunction().eval(),
}
parametrize_models = pytest.mark.parametrize("create_model", MODELS.values(), ids=MODELS)


def create_batch(batch_size=3):
    return torch.randn(batch_size, 4, 6)


def compute_value_and_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    names, parameters = zip(*model.named_parameters(), strict=True)
    dx, *gradients = torch.autograd.grad(y.sin().sum(), [x, *parameters])
    return y, dx, dict(zip(names, gradients, strict=True))


def assert_same_value_and_gradients(converted, model, x):
    actual, expected = (compute_value_and_gradients(m, x) for m in (converted, model))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def export_program(model, strict=False):
    shapes = ({0: torch.export.Dim("batch")},)
    return torch.export.export(model, (create_batch(),), dynamic_shapes=shapes, strict=strict)


def list_operators(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def export_to_onnx(model, exporter, x):
    """Return the names of the operators, and a function that runs the file in onnxruntime."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if exporter == "dynamo":
        shapes = ({0: "batch"},)
        proto = torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False).model_proto
    else:
        file = io.BytesIO()
        model = torch.jit.script(model) if exporter == "scripted" else model
        axes = {"x": {0: "batch"}}
        torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"], dynamic_axes=axes)
        proto = onnx.load_from_string(file.getvalue())
    assert {node.domain for node in proto.graph.node} == {""}
    session = runtime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    name = session.get_inputs()[0].name
    return (
        [node.op_type for node in proto.graph.node],
        lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0]),
    )


@parametrize_models
@pytest.mark.parametrize("strict", [False, True])
def test_export(create_model, strict):
    model, x = create_model(), create_batch(7)
    program = export_program(model, strict)
    assert all(name.startswith("aten.") for name in list_operators(program))
    assert_same_value_and_gradients(program.module(), model, x)
    if create_model is MODELS["fused"]:
        assert list_operators(program) == list_operators(export_program(create_baseline(), strict))


@parametrize_models
@needs_torchscript
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript(create_model, traced):
    model, x = create_model(), create_batch(7)
    classes = [type(module) for module in model.modules()]
    converted = torch.jit.trace(model, create_batch()) if traced else torch.jit.script(model)
    assert [type(module) for module in model.modules()] == classes
    assert not any(word in str(converted.inlined_graph) for word in ("elukit::", "PythonOp"))
    assert_same_value_and_gradients(converted, model, x)


@needs_torchscript
def test_a_fused_model_scripts_as_the_baseline():
    def list_node_kinds(model):
        return [node.kind() for node in torch.jit.script(model).inlined_graph.nodes()]

    baseline = create_baseline()
    assert list_node_kinds(create_fused_copy(baseline)) == list_node_kinds(baseline)


@needs_torchscript
def test_scripted_dropout_trains():
    model = nn.Sequential(ek.AlphaDropout(0.2, var=2.0), ek.FeatureAlphaDropout(0.3))
    x, outputs = create_batch(), []
    for call in (model, torch.jit.script(model)):
        torch.manual_seed(0)
        outputs.append(call(x))
    assert_close(*outputs)
    assert not torch.equal(outputs[0], x)


@parametrize_models
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_onnx(create_model, exporter):
    model, x = create_model(), create_batch(7)
    names, run = export_to_onnx(model, exporter, create_batch())
    assert "Elu" in names
    assert_close(run(x), model(x), rtol=1e-4, atol=1e-5)
    if create_model is MODELS["fused"]:
        assert names == export_to_onnx(create_baseline(), exporter, create_batch())[0]


def test_export_takes_a_tensor_or_a_number_for_any_parameter():
    class Mixed(EveryFunction):
        def forward(self, x):
            x = ek.selu(x, alpha=self.row, scale=self.row) + ek.celu(x, -3 * self.column, dim=1)
            return ek.pelu(x, 2.0, self.row) + ek.elu(x, self.row[0]) + ek.pelu(x, 1.0, 3.0)

    model, x = Mixed(), create_batch()
    assert_same_value_and_gradients(export_program(model).module(), model, x)


def test_a_bias_reaches_onnx_as_add_and_elu():
    module = ek.BiasELU(6).eval()
    nn.init.normal_(module.bias)
    assert export_to_onnx(module, "dynamo", create_batch())[0] == ["Add", "Elu"]


def test_rsl_rl_policy():
    modules = pytest.importorskip("rsl_rl.modules")
    baseline, x = modules.MLP(6, 2, [8, 8]).eval(), torch.randn(3, 6)
    policy = copy.deepcopy(create_fused_copy(baseline))
    if HAS_TORCHSCRIPT:
        assert_close(torch.jit.script(policy)(x=x), baseline(x))
    assert_close(torch.export.export(policy, (), {"x": x}).module()(x=x), baseline(x))
    for exporter in EXPORTERS:
        names, run = export_to_onnx(policy, exporter, x)
        assert names == ["Gemm", "Elu", "Gemm", "Elu", "Gemm"]
        assert_close(run(x), baseline(x))


LOAD_SCRIPT = """
import sys
sys.modules["elukit"] = None
import torch
x, expected = torch.load("data.pt")
for name in sys.argv[1:]:
    model = torch.export.load(name).module() if name.endswith("2") else torch.jit.load(name)
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-5)
print("loaded")
"""


class AllModels(nn.Module):
    def __init__(self):
        super().__init__()
        self.models = nn.ModuleList(create_model() for create_model in MODELS.values())

    def forward(self, x):
        return [model(x) for model in self.models]


def test_files_load_without_elukit(tmp_path):
    model, x = AllModels(), create_batch()
    torch.save((x, model(x)), tmp_path / "data.pt")
    files = ["exported.pt2", *["scripted.pt"] * HAS_TORCHSCRIPT]
    if HAS_TORCHSCRIPT:
        torch.jit.script(model).save(tmp_path / "scripted.pt")
    torch.export.save(export_program(model), tmp_path / "exported.pt2")
    process = subprocess.run(
        [sys.executable, "-c", LOAD_SCRIPT, *files], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.stdout == "loaded\n", process.stderr
