"""Random arguments for the property tests, and the checks that no memory but the outputs was written."""

import math
import mmap
import random
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps

import torch
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from oracle import DTYPES, guarded, randn

import interfuse as fuse
from interfuse.formats import FORMATS, STORES, format_of, parts

KIN = 8  # neighbouring seeds that differ only in their lengths and values, and so mostly share their kernels


def for_many_seeds(share=1.0):
    """Runs a test for that share of the profile's cases. A smaller seed is no simpler, so none is looked for."""
    chosen = settings(max_examples=math.ceil(share * settings().max_examples), phases=[Phase.explicit, Phase.generate])

    def with_kin(test):
        """On a GPU, compiling takes far longer than a case does."""

        @wraps(test)
        def run(*, seed, **fixtures):
            for own in range(seed * KIN, seed * KIN + (KIN if torch.get_default_device().type == "cuda" else 1)):
                test(seed=own, **fixtures)

        return chosen(given(seed=st.integers(0, 2**28 - 1))(run))

    return with_kin


def spread_out(shape, dtype, axis):
    """Room whose last index along `axis` lies past element 2**31. Only the pages that are touched take memory."""
    others = [1 if number == axis else size for number, size in enumerate(shape)]
    strides = [math.prod(others[number + 1 :]) for number in range(len(shape))]
    strides[axis] = 2**31 // max(shape[axis] - 1, 1) + 1 + math.prod(others)
    size = (strides[axis] * (shape[axis] - 1) + math.prod(others)) * dtype.itemsize
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_NORESERVE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).as_strided(shape, strides)


class Draw:
    """Hypothesis picks only a seed. Left to pick each option, it spends most cases on near copies of the simplest."""

    def __init__(self, seed, backend=None):
        torch.manual_seed(seed)
        self.generator, self.checks = torch.Generator().manual_seed(seed // KIN), []
        self.lengths = random.Random(seed)
        self.spreads_out = (backend, sys.platform) == ("cpu", "linux") and self.number(0, 4) == 0

    def number(self, low, high):
        return int(torch.randint(low, high + 1, (), generator=self.generator, device="cpu"))

    def one_of(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def length(self, *longest):
        """Up to one of these."""
        return self.lengths.randint(1, self.lengths.choice(longest))

    def coin(self):
        return self.one_of(False, True)

    def view(self, values, plain=False):
        """A copy: contiguous, or padded, stepped and permuted. Whatever lies around it would spoil a result."""
        if values is None:
            return None
        if self.spreads_out and not plain:
            return spread_out(values.shape, values.dtype, self.number(0, values.dim() - 1)).copy_(values)
        axes, layout = list(range(values.dim())), "whole" if plain else self.one_of("whole", "whole", "rows", "any")
        start, step = (0, 1) if layout == "whole" else (self.one_of(0, 1, 16), 1)
        if layout == "any":
            axes, step = sorted(axes, key=lambda axis: self.number(0, 99)), self.one_of(1, 2)
        starts = [start if axis == axes[-1] else min(start, 1) for axis in axes]
        poison = torch.nan if values.is_floating_point() else 127
        sizes = [first + step * values.shape[axis] for first, axis in zip(starts, axes, strict=True)]
        stored = torch.full(sizes, poison, dtype=values.dtype)
        view = stored[tuple(slice(first, None, step) for first in starts)]
        view = view.permute([axes.index(axis) for axis in range(len(axes))]).copy_(values)
        note(f"{view.dtype} {tuple(view.shape)}, strides {view.stride()}, offset {view.storage_offset()}")
        before = stored.clone()
        self.checks.append(lambda: torch.testing.assert_close(stored, before, rtol=0, atol=0, equal_nan=True))
        return view

    def tensor(self, *shape, dtype=None, optional=False):
        return None if optional and self.coin() else self.view(randn(*shape, dtype=dtype or self.one_of(*DTYPES)))

    def quantized(self, values, format, plain=False):
        made = fuse.quantize(values, format)
        scales = self.view(made.scales, plain or FORMATS[format].swizzled)
        return replace(made, codes=self.view(made.codes, plain), scales=scales)

    def index(self, rows, *shape):
        return self.view(torch.randint(rows, shape, dtype=self.one_of(torch.int64, torch.int32)))

    def modulation(self, batch, length, width, count, dtype=None):
        """`rows`, and tables to go with it, of which only the first is sure to be there."""
        split, kind = self.number(0, length), self.one_of(None, "index", "segments")
        if kind is None:
            rows, choices = None, [(1, batch), (1, length), (width, width, 1)]
        else:
            index = self.index(3, *self.one_of((length,), (batch, length)))
            rows = index if kind == "index" else [(0, split, 2), (split, length, 0)]
            choices = self.one_of([(3,), (width,)], [(3,), (batch,), (width,)])
        shapes = [[self.one_of(*sizes) for sizes in choices] for _ in range(count)]
        return rows, [self.tensor(*shape, dtype=dtype, optional=number > 0) for number, shape in enumerate(shapes)]

    def out(self, shape, dtype, contiguous=False):
        if self.spreads_out and not contiguous:
            return spread_out(shape, dtype, self.number(0, len(shape) - 1))
        pad = self.one_of(1, 16)
        out, assert_intact = guarded((math.prod(shape),) if contiguous or self.coin() else shape, dtype, pad)
        self.checks.append(assert_intact)
        return out.view(shape)

    def store(self, shape, dtype, format):
        """The keywords that say how and where an op stores its result."""
        note(f"stored as {format}")
        if format is None:
            return {"out": self.out(shape, dtype)}
        spec = STORES[format]
        codes, scales = parts(spec, shape)
        room = self.out(*codes), scales and self.out(*scales, contiguous=spec.swizzled)
        out = fuse.Quantized(format_of(format), tuple(shape), dtype, *room)
        calibrated = spec.tensor_range and self.coin()  # and too small for some of the values
        return {
            "out": out,
            "quantize": format,
            "tensor_scale": torch.tensor(2 / spec.tensor_range) if calibrated else None,
        }


@contextmanager
def drawing(seed, backend):
    draw = Draw(seed, backend)
    yield draw
    for check in draw.checks:
        check()
