"""Models that take a timestep for each token, of which only a few differ.

Stock code embeds every token's, and each block adds its own table to that dense tensor: 2 GB a block for Wan 2.2. Here
the stock model is handed the distinct timesteps alone, and its blocks each token's index into them.
"""

import copy
import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from interfuse.adapters.patching import Fusion, takes_extras


def modulation(table: Tensor, temb: Tensor, rows: Tensor | None = None) -> tuple[Tensor, ...]:
    """The parts of `table + temb`, for temb `[B, tokens or rows, ...]`, as a `Stream` with `rows` takes them."""
    parts = table.to(temb.device) + temb.reshape(*temb.shape[:2], *table.shape[-2:])
    return (parts if rows is None else parts.transpose(0, 1)).unbind(2)


def by_rows(blocks: str, embedder: str, dense_result: int) -> Fusion:
    """For a model with children of these names. Its last norm needs one of the embedder's results for every token."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return NotImplemented
        call = inspect.signature(type(self).forward).bind(self, *args, **kwargs)
        timestep = call.arguments["timestep"]
        shared_with_audio = "audio_hidden_states" in call.arguments and call.arguments.get("audio_timestep") is None
        if not _is_per_token(timestep) or shared_with_audio or not all(map(takes_extras, getattr(self, blocks))):
            return NotImplemented
        distinct, rows = timestep.unique(return_inverse=True)  # the step's one wait for the GPU

        def embed(*args: Any, **kwargs: Any) -> list[Any]:
            results = list(getattr(self, embedder)(*args, **kwargs))
            compact = results[dense_result]
            dense = compact.flatten(0, -2)[rows.to(compact.device)]  # the first sample's rows serve them all
            results[dense_result] = dense if compact.dim() == 3 else dense.flatten(0, 1)
            return results

        stand_in = copy.copy(self)  # the model itself may be running in another thread
        vars(stand_in).update({embedder: embed, blocks: [partial(block, rows=rows) for block in getattr(self, blocks)]})
        arguments = call.arguments | {"self": stand_in, "timestep": distinct.repeat(len(timestep), 1)}
        return type(self).forward(arguments.pop("self"), **arguments)

    return Fusion(forward, "per-token timesteps by index")


def _is_per_token(timestep: Tensor) -> bool:
    """And can be read back, which it cannot while a CUDA graph is captured."""
    if timestep.dim() != 2 or timestep.shape[1] == 1:
        return False
    return not (timestep.is_cuda and torch.cuda.is_current_stream_capturing())
