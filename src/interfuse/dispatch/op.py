"""An op: its checks, its registration with torch, and its plans.

The first call with given shapes, strides, dtypes and options is checked and planned. Later ones find that plan.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack as dispatch_modes
from torch.compiler import is_compiling

from interfuse import backends
from interfuse.dispatch.inductor import teach_symbolic_offsets
from interfuse.dispatch.overlap import overlap_check
from interfuse.dispatch.plan import Plan, Tensors, make_plan

Options = tuple[Any, ...]

MAX_PLANS = 1024  # per op, so that memory stays flat however many lengths a server sees

_forced: ContextVar[str | None] = ContextVar("interfuse_backend", default=None)
REGISTERED: dict[Any, Callable[..., None]] = {}  # what torch runs for each of our ops

_library = torch.library.Library("interfuse", "DEF")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on one back end, "triton", "cpu" or "reference". Where it cannot serve, they raise."""
    if name not in backends.NAMES:
        raise ValueError(f"the back end must be one of {', '.join(map(repr, backends.NAMES))}, got {name!r}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def backend_for(device: torch.device) -> str:
    return backends.choose(device, _forced.get())


class Output(NamedTuple):
    """What an op's check says of one result."""

    like: Tensor  # gives the dtype and device
    shape: Sequence[int] | None  # contiguous in this shape; None keeps the shape and axis order of `like`
    replaces: tuple[str, ...]  # the inputs that it may overwrite
    dtype: torch.dtype | None = None  # if not that of `like`
    packed: bool = False  # it has a byte layout of its own, so a given `out` must be contiguous

    def allocate(self) -> Tensor:
        return torch.empty_like(self.like) if self.shape is None else self.like.new_empty(self.shape, dtype=self.dtype)


class Op:
    """A computation that fills its outputs, registered as `torch.ops.interfuse.<name>`.

    `check(*inputs, *options)` raises for bad arguments and describes each output, with None for one not produced.
    `composite(*inputs, *outputs, *options)` does the job with other ops, where a back end declines it.
    """

    def __init__(
        self,
        name: str,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        options: str,
        check: Callable[..., tuple[Output | None, ...]],
        composite: Callable[..., None] | None = None,
    ) -> None:
        self.name, self.inputs, self.outputs, self.check, self.composite = name, inputs, outputs, check, composite
        self.plans: dict[object, tuple[Plan, ...]] = {}
        self.plan_count = 0
        read = [f"Tensor? {name}" for name in inputs]
        written = [f"Tensor(a{slot}!)? {name}" for slot, name in enumerate(outputs)]
        _library.define(f"{name}({', '.join([*read, *written, options]).rstrip(', ')}) -> ()")
        _library.impl(name, self._run_registered, "CompositeExplicitAutograd")
        torch.library.register_fake(f"interfuse::{name}", lambda *arguments: None, lib=_library)
        self.registered = getattr(torch.ops.interfuse, name).default
        REGISTERED[self.registered] = self._run_registered

    def run(self, tensors: Tensors, options: Options, dispatched: bool = False) -> Any:
        """Take the inputs and then the outputs, allocate those outputs that are None, and return them all."""
        if dispatched or not is_compiling():
            try:
                key = options, tensors[0].numel(), _forced.get(), is_grad_enabled(), dispatch_modes()
                plans = self.plans.get(key, ())
            except (AttributeError, TypeError):
                pass  # a symbolic size, or a bad argument, which the checks name
            else:
                for plan in plans:
                    if results := plan(tensors):
                        return results
                if dispatched or _are_plain(tensors):
                    return self._plan_and_run(key, tensors, options)
        # Through torch's dispatcher, which is all that torch.compile and tensor subclasses can see.
        _, results = self._prepare(tensors, options)
        if is_compiling():
            teach_symbolic_offsets()
        self.registered(*tensors[: len(self.inputs)], *results, *options)
        return results

    def _run_registered(self, *arguments: Any) -> None:
        end = len(self.inputs) + len(self.outputs)
        options = tuple([tuple(option) if isinstance(option, list) else option for option in arguments[end:]])
        self.run(arguments[:end], options, dispatched=True)

    def _plan_and_run(self, key: object, given: Tensors, options: Options) -> Tensors:
        outputs, results = self._prepare(given, options)
        tensors = given[: len(self.inputs)] + results
        addresses = tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors)
        written = {
            slot: output.replaces
            for slot, output in enumerate(outputs, len(self.inputs))
            if output and given[slot] is not None
        }
        check_overlap = overlap_check(given, self.inputs + self.outputs, written) if written else None
        if check_overlap is not None:
            check_overlap(addresses)
            torch.autograd.graph.increment_version([given[slot] for slot in written])
        kernel = self._kernel(tensors, options)
        kernel(tensors, addresses)

        if self.plan_count >= MAX_PLANS:
            self.forget_plans()
        self.plans[key] = (make_plan(given, results, kernel, check_overlap), *self.plans.get(key, ()))
        self.plan_count += 1
        return results

    def forget_plans(self) -> None:
        self.plans, self.plan_count = {}, 0

    def _kernel(self, tensors: Tensors, options: Options) -> backends.Kernel:
        backend = backend_for(tensors[0].device)
        if not any(result is not None and result.numel() for result in tensors[len(self.inputs) :]):
            return lambda tensors, addresses: None
        kernel, composite = self._backend_kernel(backend, tensors, options), self.composite
        if composite is None:
            return kernel

        def kernel_or_composite(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
            if kernel(tensors, addresses) is NotImplemented:
                composite(*tensors, *options)

        return kernel_or_composite

    def _backend_kernel(self, backend: str, tensors: Tensors, options: Options) -> backends.Kernel:
        return backends.plan(backend, self.name, *tensors, *options)

    def _prepare(self, tensors: Tensors, options: Options) -> tuple[tuple[Output | None, ...], Tensors]:
        """Check everything but addresses, and allocate the outputs that were not given."""
        inputs, outs = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        lead = inputs[0]
        if lead is None:
            raise TypeError(f"{self.inputs[0]} must be a tensor, got None")
        for name, tensor in zip(self.inputs + ("out",) * len(outs), tensors, strict=True):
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
            dtype = output.dtype or output.like.dtype
            if tuple(out.shape) != shape or out.dtype != dtype:
                raise ValueError(f"out must be {dtype} {shape}, got {out.dtype} {tuple(out.shape)}")
            if output.packed and not out.is_contiguous():
                raise ValueError(f"the {name} of out must be contiguous, got strides {out.stride()}")
            results.append(out)
        return outputs, tuple(results)


def _are_plain(tensors: Tensors) -> bool:
    """Whether each tensor's values lie at its address, and nothing is recording the call."""
    if torch.jit.is_tracing() or dispatch_modes():
        return False
    return all(
        t is None or (type(t) in (Tensor, torch.nn.Parameter) and not t.is_meta and not t.is_neg()) for t in tensors
    )
