"""The fused MLP on tensor cores. docs/fused_mlp.md describes its launches."""
