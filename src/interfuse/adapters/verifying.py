"""Checking an adapter against the installed library, whose blocks change between releases."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from interfuse.adapters import patching, samples
from interfuse.adapters.patching import Fusion
from interfuse.dispatch import use_backend

TOLERANCE = 1e-5  # relative, in fp32, where rounding alone gives a tenth of it

Parts = Mapping[type, frozenset[str]]


def verify(adapter: str, fusions: Mapping[type, Fusion]) -> Parts:
    """Run the adapter's tiny models stock and fused, once a process. Raises LookupError unless the two agree.

    Returns the children and parameters that each class had there.
    """
    for cls, fusion in fusions.items():
        ours = inspect.signature(fusion.forward).parameters
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in ours.values()):
            for name in inspect.signature(cls.forward).parameters.keys() - ours.keys():  # type: ignore[attr-defined]
                raise LookupError(f"the installed {cls.__name__} takes {name}, which the adapter does not know")
    return _compare(adapter, tuple((cls, fusion, cls.forward) for cls, fusion in fusions.items()))  # type: ignore[attr-defined]


@cache
def _compare(adapter: str, table: tuple[tuple[type, Fusion, Any], ...]) -> Parts:
    fusions = {cls: fusion for cls, fusion, _ in table}
    parts = dict.fromkeys(fusions, frozenset[str]())
    for name in samples.OF_ADAPTER[adapter]:
        try:
            with (
                torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), use_backend("reference"),
                torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # which may be set to multiply in bf16
            ):  # fmt: skip
                model, inputs = samples.build(name)
                for module in model.modules():
                    if hasattr(getattr(module, "processor", None), "_attention_backend"):
                        module.processor._attention_backend = "native"
                expected = samples.predict(model, inputs)
                for module in model.modules():
                    if (cls := type(module)) in fusions:
                        patching.install(module, fusions[cls])
                        parts[cls] |= _parts(module)
                error = samples.distance(samples.predict(model, inputs), expected)
        except Exception as failure:  # a changed library can fail in any way
            raise LookupError(f"the adapter does not fit the installed library: {failure!r:.200}") from failure
        if not error <= TOLERANCE:
            raise LookupError(f"the installed blocks compute something else: a tiny {name} differs by {error:.0e}")
    return parts


def _parts(module: nn.Module) -> frozenset[str]:
    return frozenset(name for name, part in (module._modules | module._parameters).items() if part is not None)


def unknown_part(module: nn.Module, parts: Parts) -> str | None:
    """A child or parameter that the stock forward uses and the tiny models lack: an option newer than the adapter."""
    used = inspect.unwrap(type(module).forward).__code__.co_names
    return min(_parts(module).intersection(used) - parts[type(module)], default=None) if parts[type(module)] else None
