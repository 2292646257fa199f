"""Ulysses sequence parallelism. A rank holds a run of the tokens, and to attend trades it for some of the heads."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor


class SplitSequence:
    """A sequence of `length` tokens cut into runs that differ by at most one. Without a group there is one run."""

    def __init__(self, length: int, group: Any = None) -> None:
        self.group, self.length = group, length
        ranks, rank = (1, 0) if group is None else (group.size(), group.rank())
        self.sizes = [length // ranks + (number < length % ranks) for number in range(ranks)]
        self.start, self.size = sum(self.sizes[:rank]), self.sizes[rank]

    def attend(self, qkv: list[Tensor], rotate: Callable[..., Any], attention: Callable[..., Tensor]) -> Tensor:
        """For this rank's q, k and v, each `[B, size, H, d]`, which are taken from the list so that they can be freed.

        `rotate(q, k, out)` writes straight into the buffer that is sent.
        """
        (batch, _, heads, dim), ranks = qkv[0].shape, len(self.sizes)
        send = qkv[0].new_empty(ranks, self.size, 3, batch, heads // ranks, dim)
        for sample in range(batch):  # the rank that a head goes to takes the place of the batch
            *pair, values = (x[sample].unflatten(1, (ranks, heads // ranks)).transpose(0, 1) for x in qkv)
            rotate(*pair, (send[:, :, 0, sample], send[:, :, 1, sample]))
            send[:, :, 2, sample] = values
        del qkv[:], pair, values
        received = self._trade(send.flatten(0, 1), [self.size] * ranks, self.sizes)
        del send
        attended = attention(*received.permute(1, 2, 0, 3, 4)).transpose(0, 1).contiguous()
        returned = self._trade(attended, self.sizes, [self.size] * ranks).unflatten(0, (ranks, self.size))
        return returned.permute(2, 1, 0, 3, 4).flatten(2, 3)

    def gather(self, x: Tensor) -> Tensor:
        """From each rank's `[..., size, D]` to the whole on all of them."""
        if self.group is None:
            return x
        ranks, rows = len(self.sizes), x.movedim(-2, 0)
        copies = rows.expand(ranks, *rows.shape).flatten(0, 1).contiguous()
        return self._trade(copies, [self.size] * ranks, self.sizes).movedim(0, -2)

    def _trade(self, send: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = send.new_empty(sum(received), *send.shape[1:])
        dist.all_to_all_single(out, send, received, sent, group=self.group)
        return out
