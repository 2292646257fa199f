"""Fused inference kernels for everything between a transformer's matmuls."""

from interfuse import nn
from interfuse.adapters import Report, accelerate, restore
from interfuse.checkpoints import CheckpointError, load_checkpoint, save_checkpoint
from interfuse.dispatch import use_backend
from interfuse.ops.activation import activation, quantize
from interfuse.ops.adaln import adaln, gated_residual, residual_adaln
from interfuse.ops.attention import attention
from interfuse.ops.linear import linear
from interfuse.ops.quantized import Quantized
from interfuse.ops.rope import rms_rope, rope
from interfuse.ops.rope_table import RopeTable

__all__ = [
    "CheckpointError",
    "Quantized",
    "Report",
    "RopeTable",
    "accelerate",
    "activation",
    "adaln",
    "attention",
    "gated_residual",
    "linear",
    "load_checkpoint",
    "nn",
    "quantize",
    "residual_adaln",
    "restore",
    "rms_rope",
    "rope",
    "save_checkpoint",
    "use_backend",
]
