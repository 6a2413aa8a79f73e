"""The PyTorch networks that `models` times. Each factory takes the input tensor."""

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .model_specs import DEEP_WIDTHS, MLP_WIDTHS, RSL_RL_WIDTHS


def _create_rsl_rl_mlp(x: Tensor) -> Any:
    input_width, *hidden_widths, output_width = RSL_RL_WIDTHS
    return import_module("rsl_rl.modules").MLP(input_width, output_width, hidden_widths, "elu")


def create_mlp(widths: Sequence[int], activation: type[nn.Module]) -> nn.Module:
    layers = [m for n_in, n_out in pairwise(widths) for m in (nn.Linear(n_in, n_out), activation())]
    return nn.Sequential(*layers[:-1])


def _create_conv_stack(x: Tensor) -> nn.Module:
    """Return 17 convolutions of 32 channels, with an ELU after each but the last."""
    channels = pairwise([x.shape[1], *[32] * 16, x.shape[1]])
    layers = [m for pair in channels for m in (nn.Conv2d(*pair, 3, padding=1), nn.ELU())]
    return nn.Sequential(*layers[:-1])


def _create_mimi(x: Tensor) -> nn.Module:
    """Return Mimi's two convolutional networks, without the transformers between them."""
    mimi = import_module("transformers.models.mimi.modeling_mimi")
    config = mimi.MimiConfig()
    return nn.Sequential(mimi.MimiEncoder(config), mimi.MimiDecoder(config))


def _create_encodec(x: Tensor) -> nn.Module:
    from transformers import EncodecConfig, EncodecModel

    # The quantizer between these has no activations, and passes no gradient.
    codec = EncodecModel(EncodecConfig())
    return nn.Sequential(codec.encoder, codec.decoder)


class _Apertus(nn.Module):
    """Four layers with the proportions of Apertus 8B. The input is the tokens' embeddings."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        transformers, width = import_module("transformers"), x.shape[-1]
        sizes = {"hidden_size": width, "intermediate_size": width * 21 // 4, "vocab_size": 16}
        group_count = max(width // 512, 1)
        heads = {"num_attention_heads": 4 * group_count, "num_key_value_heads": group_count}
        config = transformers.ApertusConfig(num_hidden_layers=4, **sizes, **heads)
        self.net = transformers.ApertusModel(config)

    def forward(self, x: Tensor) -> Any:
        return self.net(inputs_embeds=x, use_cache=False).last_hidden_state


class _Gat(nn.Module):
    """Two layers of graph attention, on a random graph with four edges per node."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        gat = import_module("torch_geometric.nn").GAT
        self.net = gat(x.shape[1], 64, num_layers=2, out_channels=8, heads=8, act="elu")
        self.edges = torch.randint(len(x), (2, 4 * len(x)), device=x.device)

    def forward(self, x: Tensor) -> Any:
        return self.net(x, self.edges)


def _create_unet(x: Tensor) -> Any:
    unet = import_module("monai.networks.nets").UNet
    return unet(x.ndim - 2, x.shape[1], 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)


NETWORK_FACTORIES: dict[str, Callable[[Tensor], Any]] = {
    "rsl_rl": _create_rsl_rl_mlp,
    "rsl_rl-layers": lambda x: create_mlp(RSL_RL_WIDTHS, nn.ELU),
    "rl_games": lambda x: create_mlp(MLP_WIDTHS["rl_games"], nn.ELU),
    "deep-mlp": lambda x: create_mlp(DEEP_WIDTHS, nn.SiLU),
    "conv-stack": _create_conv_stack,
    "encodec": _create_encodec,
    "mimi": _create_mimi,
    "apertus": _Apertus,
    "gat": _Gat,
    "unet": _create_unet,
}
