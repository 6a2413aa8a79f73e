"""The PyTorch providers of `models`: each model unmodified, after `fuse`, and with alternatives."""

import gc
import random
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import elukit.torch as ek

from ..harness.framework import Framework
from ..harness.results import Row
from ..harness.timing import Call
from ..harness.torch_framework import report_compile_errors
from .model_specs import GPU_MODES, ModelProvider
from .torch_networks import NETWORK_FACTORIES


def create_providers(framework: Framework, row: Row, x: Tensor) -> dict[str, ModelProvider]:
    torch.compiler.reset()
    gc.collect()  # Uncollected fused models of the previous case keep their classes wrapped.
    providers, compiled_names = {}, []
    for name in ["stock", "elukit", *_list_extra_providers(row)]:
        torch.manual_seed(0)
        mode = "compiled" if name.endswith("compiled") else row["mode"]
        if row["model"] == "ppo":
            model, provider = _create_ppo(row, x)
        else:
            model = NETWORK_FACTORIES[row["model"]](x).to(x).train(row["step"] == "training")
            provider = _create_provider(_configure_model(name, model), mode, row["step"], x)
        if name.endswith("without oneDNN"):
            provider = provider._replace(step=Call(_run_without_onednn, (provider.step,)))
        if name.startswith("elukit"):
            ek.fuse(model, recompute=name != "elukit, recompute=False")
        elif name == "stock" and mode != "compiled":
            for module in model.modules():
                module.forward = module.forward  # Bind it before `fuse` wraps the class's.
        providers[name] = provider
        compiled_names += [name] * (mode == "compiled")
    for name in compiled_names:
        with report_compile_errors("--mode eager"):
            providers[name].compute_output()
    return providers


def _list_extra_providers(row: Row) -> list[str]:
    if row["mode"] != "peers":
        return ["elukit, recompute=False"] * (row["mode"] in GPU_MODES)
    names = ["compiled"] + ["in place"] * (row["model"] != "apertus")
    if row["step"] == "training":
        names += ["elukit compiled", "checkpoint"]
    if row["model"] in ("rsl_rl", "rl_games"):
        names += ["no activation", "elukit without oneDNN"]
    return names


def _configure_model(name: str, model: Any) -> Any:
    """Return the model as the provider `name` runs it."""
    activations = [m for m in model.modules() if isinstance(m, (nn.ELU, nn.SiLU))]
    match name:
        case "in place":
            # A residual block's first activation may not overwrite the block's input.
            blocks = [m for m in model.modules() if type(m).__name__.endswith("Block")]
            for module in activations:
                module.inplace = all(module is not block.block[0] for block in blocks)
        case "no activation":
            return nn.Sequential(*(layer for layer in model if layer not in activations))
        case "checkpoint":
            blocks = [m for m in model.modules() if type(m).__name__.endswith(("Block", "Layer"))]
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            if not blocks:
                segment_count = round(len(model) ** 0.5)
                model.forward = partial(
                    checkpoint_sequential, [*model], segment_count, use_reentrant=False
                )
    return model


def _run_without_onednn(step: Call) -> Any:
    onednn: Any = torch.backends.mkldnn
    with onednn.flags(enabled=False, allow_tf32=None):
        return step()


def _create_provider(model: nn.Module, mode: str, step: str, x: Tensor) -> ModelProvider:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    forward = _wrap_for_mode(model, mode, len(x))
    # Inference mode would disable forward-mode AD.
    no_grad = torch.no_grad if mode == "jvp" else torch.inference_mode

    def run_training_step() -> None:
        (forward(x) - 1).square().mean().backward()
        if mode not in GPU_MODES:  # The optimizer's launches would mask elukit's host time.
            optimizer.step()
        optimizer.zero_grad()

    def run_inference() -> Any:
        with no_grad():
            return forward(x)

    if step == "training":
        return ModelProvider(Call(run_training_step), lambda: forward(x))
    return ModelProvider(Call(run_inference), run_inference)


def _wrap_for_mode(model: nn.Module, mode: str, row_count: int) -> Callable[[Tensor], Any]:
    match mode:
        case "compiled":
            from torch._dynamo import config

            # After EnCodec's graph breaks, each layer recompiles the same code for its shape.
            patch_limits: Any = config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True)
            compiled: Any = torch.compile(model, dynamic=False)
            return patch_limits(compiled.__call__)
        case "gpu-autocast":
            device_type = next(model.parameters()).device.type
            return torch.autocast(device_type, torch.bfloat16)(model.__call__)
        case "vmap":
            return torch.vmap(model)
        case "jvp":
            return lambda x: torch.func.jvp(model, (x,), (x,))[1]
        case "new-rows":
            row_counts = range(row_count - row_count // 8, row_count + 1)
            shuffled = cycle(random.Random(0).sample(row_counts, len(row_counts)))
            return lambda x: model(x[: next(shuffled)])
    return model


def _create_ppo(row: Row, x: Tensor) -> tuple[nn.Module, ModelProvider]:
    """Return PPO's policy for CartPole. Training calls `learn` for len(x) steps."""
    agent = import_module("stable_baselines3").PPO(
        "MlpPolicy",
        "CartPole-v1",
        n_steps=max(len(x), 2),
        batch_size=min(max(len(x), 2), 64),
        policy_kwargs={"activation_fn": nn.ELU},
        seed=0,
        device=x.device,
    )
    if row["step"] == "training":
        step = Call(agent.learn, (len(x),))
    else:
        step = Call(agent.predict, (x[0].cpu().numpy(),))
    return agent.policy, ModelProvider(step, lambda: agent.policy.predict_values(x))
