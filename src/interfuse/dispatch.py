"""Back-end choice, torch op registration, and the cheap path for repeated calls.

The first call with given shapes, strides, dtypes and options is checked and planned. Later ones look the plan up,
allocate and launch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from interfuse import backends
from interfuse.overlap import overlap_guard

Tensors = tuple[Tensor | None, ...]
Plan = Callable[[Tensors, Tensors], Any]

MAX_PLANS = 1024  # per op, so that memory stays flat however many lengths a server sees

_forced: ContextVar[str | None] = ContextVar("interfuse_backend", default=None)
_library = torch.library.Library("interfuse", "DEF")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on one back end, "reference" or "triton". Where it cannot serve, they raise."""
    if name not in backends.NAMES:
        raise ValueError(f"the back end must be one of {', '.join(map(repr, backends.NAMES))}, got {name!r}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


class Output(NamedTuple):
    """What an op's check says of one result."""

    like: Tensor  # gives the dtype and device
    shape: Sequence[int] | None  # contiguous in this shape; None keeps the shape and axis order of `like`
    replaces: tuple[str, ...]  # the inputs that it may overwrite

    def allocate(self) -> Tensor:
        return torch.empty_like(self.like) if self.shape is None else self.like.new_empty(self.shape)


class Op:
    """A computation that fills its outputs, registered as `torch.ops.interfuse.<name>`.

    `check(*inputs, *options)` raises for bad arguments and describes each output, with None for one not produced.
    """

    def __init__(
        self,
        name: str,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        options: str,
        check: Callable[..., tuple[Output | None, ...]],
    ) -> None:
        self.name, self.inputs, self.outputs, self.check = name, inputs, outputs, check
        self.plans: dict[object, Plan] = {}
        read = [f"Tensor? {name}" for name in inputs]
        written = [f"Tensor(a{slot}!)? {name}" for slot, name in enumerate(outputs)]
        _library.define(f"{name}({', '.join([*read, *written, options])}) -> ()")
        _library.impl(name, self._run_registered, "CompositeExplicitAutograd")
        torch.library.register_fake(f"interfuse::{name}", lambda *arguments: None, lib=_library)
        self.registered = getattr(torch.ops.interfuse, name).default

    def __call__(self, inputs: Tensors, outs: Tensors, options: tuple[Any, ...]) -> Any:
        """Run the op and return its outputs. Those of `outs` that are None are allocated."""
        if not is_compiling():
            try:
                signature = _signature(inputs + outs, options)
                plan = self.plans.get(signature)
            except (AttributeError, TypeError, RuntimeError):
                pass  # a symbolic shape, or a bad argument, which the checks name
            else:
                if plan is not None:
                    return plan(inputs, outs)
                if _are_plain(inputs + outs):
                    return self._plan_and_run(signature, inputs, outs, options)
        # Through torch's dispatcher, which is all that torch.compile and tensor subclasses can see.
        _, results = self._prepare(inputs, outs, options)
        self.registered(*inputs, *results, *options)
        return results

    def _run_registered(self, *arguments: Any) -> None:
        split, end = len(self.inputs), len(self.inputs) + len(self.outputs)
        options = tuple([tuple(option) if isinstance(option, list) else option for option in arguments[end:]])
        signature = _signature(arguments[:end], options)
        if plan := self.plans.get(signature):
            plan(arguments[:split], arguments[split:end])
        else:
            self._plan_and_run(signature, arguments[:split], arguments[split:end], options)

    def _plan_and_run(self, signature: object, inputs: Tensors, outs: Tensors, options: tuple[Any, ...]) -> Tensors:
        outputs, results = self._prepare(inputs, outs, options)
        produced = [result for result in results if result is not None]
        backend = backends.choose(produced[0].device, _forced.get())
        kernel: backends.Kernel = lambda tensors, addresses: None  # noqa: E731
        if any(result.numel() for result in produced):
            kernel = backends.plan(backend, self.name, *inputs, *results, *options)

        slots = range(len(inputs), len(inputs) + len(outs))
        given = {slot: output.replaces for slot, output, out in zip(slots, outputs, outs) if output and out is not None}
        fresh = [(slot, _allocator(t)) for slot, t in zip(slots, results) if t is not None and slot not in given]
        guard = overlap_guard(inputs + outs, self.inputs + self.outputs, given) if given else None

        def plan(inputs: Tensors, outs: Tensors, fresh: list[tuple[int, Callable[[], Tensor]]] = fresh) -> Tensors:
            tensors: list[Any] = [*inputs, *outs]
            for slot, allocate in fresh:
                tensors[slot] = allocate()
            addresses = [0 if t is None else t.data_ptr() for t in tensors]
            if guard is not None:
                guard(addresses)
                increment_version([tensors[slot] for slot in given])
            kernel(tensors, addresses)
            return tuple(tensors[slots.start :])

        plan(inputs, results, [])
        if len(self.plans) >= MAX_PLANS:
            self.plans.clear()
        self.plans[signature] = plan
        return results

    def _prepare(self, inputs: Tensors, outs: Tensors, options: tuple[Any, ...]) -> tuple[tuple[Output | None, ...], Tensors]:
        """Check everything but addresses, and allocate the outputs that were not given."""
        lead = inputs[0]
        if lead is None:
            raise TypeError(f"{self.inputs[0]} must be a tensor, got None")
        for name, tensor in zip(self.inputs + ("out",) * len(outs), inputs + outs, strict=True):
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
            if tensor.layout != torch.strided or tensor.is_nested:
                raise TypeError(f"{name} must be a dense tensor, got a nested or sparse one")
            if tensor.device != lead.device:
                raise ValueError(f"{name} must be on {lead.device} as {self.inputs[0]} is, got {tensor.device}")
            if tensor.requires_grad and is_grad_enabled():
                raise RuntimeError(
                    f"{name} requires grad, but interfuse has no backward pass; "
                    "call it under torch.no_grad() or torch.inference_mode()"
                )
        outputs = self.check(*inputs, *options)
        results = []
        for name, output, out in zip(self.outputs, outputs, outs, strict=True):
            if out is None:
                results.append(None if output is None else output.allocate())
                continue
            if output is None:
                raise ValueError(f"out holds a tensor for {name}, which this call does not produce")
            shape = tuple(output.like.shape if output.shape is None else output.shape)
            if tuple(out.shape) != shape or out.dtype != output.like.dtype:
                raise ValueError(f"out must be {output.like.dtype} {shape}, got {out.dtype} {tuple(out.shape)}")
            results.append(out)
        return outputs, tuple(results)


def _signature(tensors: Tensors, options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Everything that checks and plans may depend on."""
    layouts = [
        t if t is None else (type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg())
        for t in tensors
    ]
    return options, _forced.get(), is_grad_enabled(), *layouts


def _are_plain(tensors: Tensors) -> bool:
    """Whether each tensor's values lie at its address, and nothing is recording the call."""
    return not torch.jit.is_tracing() and all(
        t is None or (type(t) in (Tensor, torch.nn.Parameter) and not t.is_meta and not t.is_neg()) for t in tensors
    )


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    shape, strides = tuple(like.shape), like.stride()
    if like.is_cuda and torch.cuda.device_count() == 1:
        # What compiled graphs allocate with: it skips torch's dispatcher, and so can only serve the current GPU.
        return partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, like.dtype)
    return partial(torch.empty_strided, shape, strides, dtype=like.dtype, device=like.device)
