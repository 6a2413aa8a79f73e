"""The models of the `models` and `mlp` studies: their requirements, widths and input shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..harness.timing import Call


class ModelSpec(NamedTuple):
    framework: str
    #: The module that it imports, and the package that provides the module.
    module: str
    package: str
    #: An upper bound on a training step's memory, as a multiple of the input's.
    memory_factor: int


class ModelProvider(NamedTuple):
    step: Call
    compute_output: Callable[[], Any]


MODELS = {
    "rsl_rl": ModelSpec("torch", "rsl_rl", "rsl-rl-lib", 20),
    "rsl_rl-layers": ModelSpec("torch", "torch", "torch", 20),
    "rl_games": ModelSpec("torch", "torch", "torch", 40),
    "deep-mlp": ModelSpec("torch", "torch", "torch", 20),
    "conv-stack": ModelSpec("torch", "torch", "torch", 400),
    "mimi": ModelSpec("torch", "transformers", "transformers", 8000),
    "encodec": ModelSpec("torch", "transformers", "transformers", 8000),
    "apertus": ModelSpec("torch", "transformers", "transformers", 400),
    "ppo": ModelSpec("torch", "stable_baselines3", "stable-baselines3", 1000),
    "gat": ModelSpec("torch", "torch_geometric", "torch_geometric", 1000),
    "unet": ModelSpec("torch", "monai", "monai", 1000),
    "jax-mlp": ModelSpec("jax", "jax", "jax", 20),
    "jax-small-mlp": ModelSpec("jax", "jax", "jax", 40),
    "flax-mlp": ModelSpec("jax", "flax", "flax", 30),
}
DEFAULT_MODES = ("eager", "compiled", "vmap", "jvp", "new-rows", "peers")
#: Forward and backward at GPU sizes: in the model's dtype, in TF32, and under bfloat16 autocast.
GPU_MODES = ("gpu", "gpu-tf32", "gpu-autocast")
MODES = (*DEFAULT_MODES, *GPU_MODES)
STEPS = ("training", "inference")

RSL_RL_WIDTHS = (235, 512, 256, 128, 12)
DEEP_WIDTHS = (256,) * 9 + (8,)
SMALL_POLICY_WIDTHS = (17, 64, 64, 6)
#: The values of `mlp --network`.
MLP_WIDTHS = {
    "rsl_rl": RSL_RL_WIDTHS,
    "rl_games": (108, 400, 200, 100, 21),
    "narrow": (3, 64, 64, 64, 1),
    "deep": DEEP_WIDTHS,
    "wide": (512, 1024, 1024, 1024, 16),
}
PPO_ROLLOUT_LENGTH, UNET_EDGE_LENGTH = 256, 64
APERTUS_TOKEN_COUNT, APERTUS_WIDTH = 512, 512

#: The input shapes in the mode "peers". Only the first two models also run inference in it.
LARGE_INPUTS = {
    "rsl_rl": [[4096, RSL_RL_WIDTHS[0]], [24576, RSL_RL_WIDTHS[0]]],
    "rl_games": [[4096, 108], [32768, 108]],
    "deep-mlp": [[16384, DEEP_WIDTHS[0]]],
    "conv-stack": [[16, 3, 64, 64]],
    "encodec": [[1, 1, 240000]],
    "mimi": [[1, 1, 240000]],
    "apertus": [[4, APERTUS_TOKEN_COUNT, APERTUS_WIDTH]],
}
#: The training input shapes in `GPU_MODES`, with their dtype and modes.
GPU_INPUTS = {
    "rsl_rl-layers": ([[24576, RSL_RL_WIDTHS[0]], [98304, RSL_RL_WIDTHS[0]]], "float32", GPU_MODES),
    "rl_games": ([[32768, 108]], "float32", GPU_MODES[2:]),
    "deep-mlp": ([[131072, DEEP_WIDTHS[0]]], "float32", GPU_MODES[1:]),
    "conv-stack": ([[64, 3, 128, 128]], "float32", GPU_MODES[1:]),
    "encodec": ([[32, 1, 48000]], "float32", GPU_MODES[1:2]),
    "apertus": ([[4, 2048, 2048]], "bfloat16", GPU_MODES[:1]),
}


def list_gpu_input_shapes(model: str, mode: str, step: str, dtype: str) -> list[list[int]]:
    shapes, model_dtype, modes = GPU_INPUTS.get(model, ([], "", ()))
    if dtype != model_dtype or mode not in modes:
        return []
    if step == "training":
        return shapes
    return [[4096, RSL_RL_WIDTHS[0]]] if (model, mode) == ("rsl_rl-layers", "gpu-tf32") else []


def list_input_shapes(
    model: str, mode: str, step: str, is_first_dtype: bool, sizes: list[int]
) -> list[list[int]]:
    """`sizes` is sorted. Only an MLP's largest batch runs in more than the first dtype."""
    match model, mode, is_first_dtype:
        case _, "peers", True if step == "training" or model in ("rsl_rl", "rl_games"):
            return LARGE_INPUTS.get(model, [])
        case "jax-small-mlp", "compiled", True:
            return [[size, SMALL_POLICY_WIDTHS[0]] for size in sizes if size <= 4096]
        case "flax-mlp", "compiled", True:
            return [[size, DEEP_WIDTHS[0]] for size in sizes[-3:]]
        case "rsl_rl", "eager", True:
            return [[size, RSL_RL_WIDTHS[0]] for size in sizes]
        case ("rsl_rl", "eager", _) | ("rsl_rl" | "jax-mlp", "compiled", _):
            return [[sizes[-1], RSL_RL_WIDTHS[0]]]
        case "rsl_rl", "vmap" | "jvp" | "new-rows", True:
            return [[size, RSL_RL_WIDTHS[0]] for size in sizes if size <= 4096][-3:]
        case "encodec", "eager", True:
            return [[1, 1, size] for size in sizes]
        case "encodec", "compiled", True:
            return [[1, 1, sizes[-1]]]
        case "apertus", "eager", True:
            return [[size, APERTUS_TOKEN_COUNT, APERTUS_WIDTH] for size in sizes]
        case "ppo", "eager", _:
            return [[PPO_ROLLOUT_LENGTH if step == "training" else 1, 4]]
        case "gat", "eager", True:
            return [[30, 16]]
        case "unet", "eager", True:
            return [[2, 1, *[UNET_EDGE_LENGTH] * 3]]
    return []
