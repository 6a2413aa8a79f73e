"""Training follows the baseline's loss curve, with the row-block MLP and recomputed outputs."""

import pytest
import torch
import torch.nn.functional as F
from dispatch_overrides import record_kernel_calls
from fusing import create_model_pair
from torch import nn
from torch.testing import assert_close


def record_losses(model, compute_loss, step_count):
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(step_count):
        (loss := compute_loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_digits_at_default_thresholds():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    baseline, fused, _ = create_model_pair(
        lambda: nn.Sequential(
            nn.Linear(64, 640), nn.ELU(), nn.Linear(640, 32), nn.ELU(), nn.Linear(32, 10)
        )
    )
    assert type(fused(x).grad_fn).__name__ == "_RowBlockMLPBackward"
    baseline_losses, fused_losses = (
        record_losses(m, lambda m: F.cross_entropy(m(x), labels), 40) for m in (baseline, fused)
    )
    assert_close(fused_losses, baseline_losses, rtol=1e-3, atol=0)
    assert fused_losses[-1] < fused_losses[0] / 10


def test_small_apertus_model(large):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 20}
    config = transformers.ApertusConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    baseline, fused, _ = create_model_pair(lambda: transformers.ApertusForCausalLM(config).float())
    tokens = (torch.arange(12) + torch.randint(20, (8, 1))) % 20

    def compute_loss(model):
        return model(tokens, labels=tokens).loss

    with record_kernel_calls() as kernel_calls:
        fused_losses = record_losses(fused, compute_loss, 60)
    assert len(kernel_calls) == 60 * (3 + 2 + 3)  # All but the last are recomputed.
    assert_close(fused_losses, record_losses(baseline, compute_loss, 60), rtol=1e-3, atol=0)
    assert fused_losses[-1] < fused_losses[0] / 2
