"""Putting the fused ops into stock models, and taking them out again."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from packaging.version import Version
from torch import nn

from interfuse.adapters import patching
from interfuse.adapters.patching import Fusion
from interfuse.adapters.quantizing import Filter, check_quantizable, quantize_blocks
from interfuse.adapters.report import Report
from interfuse.formats import FORMATS
from interfuse.nn import Linear
from interfuse.ops.checks import check_choice


class Family(NamedTuple):
    adapter: str  # a module of this package with a table FUSIONS; it is imported when a model needs it
    oldest: str  # release of the model's library whose blocks the adapter is tested against


# By the module that defines the family's classes.
FAMILIES = {
    "diffusers.models.transformers.transformer_flux": Family("flux", "0.44"),
    "diffusers.models.transformers.transformer_minimax_h3": Family("minimax_h3", "0.44"),
    "transformers.models.llama.modeling_llama": Family("llama", "5.17"),
}


def accelerate(model: Any, quantize: str | None = None, *, filter: Filter | None = None) -> Report:
    """Run a model's norms, modulation, RoPE, activations and residuals as fused kernels, in place.

    Unless `quantize` is given, only rounding changes: weights, state-dict keys and hooks stay as they are, and a call
    that needs gradients runs the stock code. Calling this twice is harmless.

    Args:
        model: a module, or a pipeline, whose modules are each accelerated.
        quantize: a format for the linear layers of the blocks; see `interfuse.quantize`. Their weights are replaced.
            Modulation, embeddings and output heads are left alone.
        filter: given each such layer's name and the layer, says whether to quantize it.

    Returns:
        What was fused, and what was left alone and why.
    """
    check_choice("quantize", quantize, (*FORMATS, None))
    if filter is not None and (quantize is None or not callable(filter)):
        raise TypeError("filter must be a function of a layer's name and the layer, and needs quantize")
    report, known = Report(), []
    for prefix, component in _components(model):
        label = prefix or type(component).__name__
        try:
            known.append((prefix, label, component, _fusions_for(component)))
        except LookupError as error:
            report.skipped[label] = str(error)
        else:
            if quantize is not None:
                check_quantizable(label, component)
    for prefix, label, component, fusions in known:
        for name, module in component.named_modules(prefix=prefix):
            stock = next((cls for cls in type(module).__mro__ if cls in fusions), None)
            if stock is None:
                continue
            if reason := _patch(module, stock, fusions[stock]):
                report.skipped[name or label] = reason
            else:
                report.fused[name or label] = fusions[stock].summary
        if quantize is not None:
            quantize_blocks(prefix, component, fusions, quantize, filter, report)
    return report


def restore(model: Any) -> None:
    """Give a module or a pipeline its stock forwards back. A quantized one is refused."""
    modules = [item for prefix, component in _components(model) for item in component.named_modules(prefix=prefix)]
    for name, module in modules:
        if isinstance(module, Linear):
            raise RuntimeError(f"{name or 'the layer'} is quantized and its weights are gone; load the model again")
    for _, module in modules:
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
