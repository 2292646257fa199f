"""Reading other tools' quantized safetensors, and writing our own."""

from interfuse.checkpoints.files import CheckpointError
from interfuse.checkpoints.loading import load_checkpoint
from interfuse.checkpoints.native import save_checkpoint

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]
