"""`fuse` on transformers' xIELU, and the tensors that the smooth activations save."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from fusing import assert_models_close, create_model_pair, list_kernel_calls, list_statuses
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import elukit.torch as ek

pytestmark = pytest.mark.usefixtures("large")


@pytest.fixture
def xielu_class():
    return pytest.importorskip("transformers.activations").XIELUActivation


def test_a_small_apertus_model_keeps_its_state_dict_and_gradients():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 20}
    config = transformers.ApertusConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    baseline, fused, report = create_model_pair(
        lambda: transformers.ApertusForCausalLM(config).float()
    )
    tokens = torch.randint(20, (2, 7))
    assert list_statuses(report) == ["swapped"] * 2
    assert len(list_kernel_calls(fused, tokens)) == 2
    assert_close(fused.state_dict(), baseline.state_dict(), rtol=0, atol=0)
    losses = [model(tokens, labels=tokens).loss for model in (fused, baseline)]
    assert_close(*losses)
    pairs = zip(losses, (fused, baseline), strict=True)
    assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss, model in pairs))


@pytest.mark.parametrize("input_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("module_dtype", [torch.bfloat16, torch.float32])
def test_the_result_has_the_baselines_dtype(xielu_class, input_dtype, module_dtype):
    baseline, fused, _ = create_model_pair(lambda: xielu_class(dtype=module_dtype))
    x = torch.randn(5, 6, dtype=input_dtype)
    assert len(list_kernel_calls(fused, x)) == 1
    assert_close(fused(x), baseline(x), rtol=0.02, atol=0.02)


def test_copies_stay_fused_and_a_checkpoint_falls_back(xielu_class):
    baseline, fused, _ = create_model_pair(lambda: xielu_class(dtype=torch.float32))
    for copied in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert len(list_kernel_calls(copied)) == 1
        assert_models_close(baseline, copied)
    assert not list_kernel_calls(lambda x: checkpoint(fused, x, use_reentrant=False))


def test_a_patched_module_is_not_fused(xielu_class):
    patched, with_kernel = xielu_class(), xielu_class()
    patched._xielu_python, with_kernel._xielu_cuda_obj = torch.sin, object()
    assert list_statuses(ek.fuse(nn.Sequential(patched, with_kernel))) == ["left alone"] * 2


def test_fuse_does_not_import_transformers():
    code = "import sys, torch, elukit.torch as ek; ek.fuse(torch.nn.GELU()); print(*sys.modules)"
    assert b"transformers" not in subprocess.check_output([sys.executable, "-c", code]).split()


@pytest.mark.parametrize(
    "module_class", [nn.Sigmoid, nn.Tanh, nn.Softplus, nn.SiLU, nn.Mish, nn.GELU]
)
def test_a_smooth_module_saves_the_baselines_tensors(module_class):
    def identify_saved_tensors(module):
        tensors = []
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda t: t):
            y = module(x)
        return [(t.data_ptr() == x.data_ptr(), t.data_ptr() == y.data_ptr()) for t in tensors]

    baseline, fused, _ = create_model_pair(module_class)
    x = torch.randn(5, 6, requires_grad=True)
    assert identify_saved_tensors(fused) == identify_saved_tensors(baseline)
