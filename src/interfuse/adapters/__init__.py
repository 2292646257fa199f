"""Putting the fused ops into stock models, and taking them out again."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from packaging.version import Version
from torch import nn

from interfuse.adapters import patching
from interfuse.adapters.patching import Fusion
from interfuse.adapters.report import Report


class Family(NamedTuple):
    adapter: str  # a module of this package with a table FUSIONS; it is imported when a model needs it
    oldest: str  # release of the model's library whose blocks the adapter is tested against


# By the module that defines the family's classes.
FAMILIES = {
    "diffusers.models.transformers.transformer_flux": Family("flux", "0.44"),
    "diffusers.models.transformers.transformer_minimax_h3": Family("minimax_h3", "0.44"),
    "transformers.models.llama.modeling_llama": Family("llama", "5.17"),
}


def accelerate(model: Any) -> Report:
    """Run a model's norms, modulation, RoPE, activations and residuals as fused kernels, in place.

    Only rounding changes. Weights, state-dict keys and hooks stay as they are, and a call that needs gradients runs the
    stock code. Calling this twice is harmless.

    Args:
        model: a module, or a pipeline, whose modules are each accelerated.

    Returns:
        What was fused, and what was left alone and why.
    """
    report = Report()
    for prefix, component in _components(model):
        label = prefix or type(component).__name__
        try:
            fusions = _fusions_for(component)
        except LookupError as error:
            report.skipped[label] = str(error)
            continue
        for name, module in component.named_modules(prefix=prefix):
            stock = next((cls for cls in type(module).__mro__ if cls in fusions), None)
            if stock is None:
                continue
            if reason := _patch(module, stock, fusions[stock]):
                report.skipped[name or label] = reason
            else:
                report.fused[name or label] = fusions[stock].summary
    return report


def restore(model: Any) -> None:
    """Give a module or a pipeline its stock forwards back."""
    for _, component in _components(model):
        for module in component.modules():
            patching.uninstall(module)


def _components(model: Any) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(model, nn.Module):
        yield "", model
        return
    parts = model.components if hasattr(model, "components") else {"model": getattr(model, "model", None)}
    modules = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not modules:
        raise TypeError(f"model must be a torch.nn.Module or a pipeline that holds one, got {type(model).__name__}")
    yield from modules.items()


def _fusions_for(component: nn.Module) -> dict[type, Fusion]:
    sources = {cls.__module__ for module in component.modules() for cls in type(module).__mro__}
    fusions: dict[type, Fusion] = {}
    for source in sources & FAMILIES.keys():
        library, family = import_module(source.partition(".")[0]), FAMILIES[source]
        if Version(library.__version__).release < Version(family.oldest).release:
            raise LookupError(f"needs {library.__name__} {family.oldest} or later, found {library.__version__}")
        fusions |= import_module(f"{__name__}.{family.adapter}").FUSIONS
    if not fusions:
        raise LookupError(f"there is no adapter for {type(component).__name__}")
    return fusions


def _patch(module: nn.Module, stock: type, fusion: Fusion) -> str | None:
    """Returns the reason if the module will go on running its own code."""
    if type(module) is not stock:
        return f"{type(module).__name__} is a subclass of {stock.__name__} and may compute something else"
    if not patching.install(module, fusion):
        return "other code has replaced its forward"
    if obstacle := fusion.obstacle(module):
        return f"runs its stock code while {obstacle}"
    return None
