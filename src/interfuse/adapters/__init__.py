"""Putting the fused ops into stock models, and taking them out again."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from packaging.version import Version
from torch import nn

from interfuse.adapters import patching
from interfuse.adapters.patching import PRECISION, UNREHEARSED, Fusion
from interfuse.adapters.quantizing import Filter, check_quantizable, foreign_layers, quantize_blocks, stack_siblings
from interfuse.adapters.report import Report
from interfuse.adapters.verifying import Parts, unknown_part, verify
from interfuse.formats import FORMATS
from interfuse.nn import Linear
from interfuse.ops.attention import PRECISIONS
from interfuse.ops.checks import check_choice

_DIFFUSERS, _TRANSFORMERS = "diffusers.models.transformers.transformer_{}", "transformers.models.{0}.modeling_{0}"
_SAME_NAME = ("flux", "flux2", "krea2", "wan", "ltx", "ltx2", "z_image", "hunyuan_video", "minimax_h3")

# From the module that defines a family's classes to its adapter: a module of this package with a table FUSIONS, which
# is imported when a model needs it.
FAMILIES = {
    **{_DIFFUSERS.format(name): name for name in _SAME_NAME},
    _DIFFUSERS.format("qwenimage"): "qwen_image",
    **{_TRANSFORMERS.format(name): name for name in ("llama", "qwen3", "deepseek_v3")},
}
OLDEST = {"diffusers": "0.44", "transformers": "5.17"}  # releases that the adapters are tested against


def accelerate(
    model: Any, quantize: str | None = None, attention: str | None = None, *, filter: Filter | None = None
) -> Report:
    """Run a model's norms, modulation, RoPE, activations and residuals as fused kernels, in place.

    Without `quantize` or 8-bit attention, only rounding changes: weights, state-dict keys and hooks stay as they are,
    and a call that needs gradients runs the stock code. Calling this twice is harmless.

    Args:
        model: a module, or a pipeline, whose modules are each accelerated.
        quantize: a format for the linear layers of the blocks; see `interfuse.quantize`. Their weights are replaced.
            Modulation, embeddings and output heads are left alone.
        attention: a precision for the attention of diffusion models; see `interfuse.attention`. It is "16bit" at
            first, which gives way to any back end that is set. None keeps the precision as it is.
        filter: given each layer's name and the layer, says whether to quantize it.

    Returns:
        What was fused, and what was left alone and why.
    """
    check_choice("quantize", quantize, (*FORMATS, None))
    check_choice("attention", attention, (*PRECISIONS, None))
    if filter is not None and (quantize is None or not callable(filter)):
        raise TypeError("filter must be a function of a layer's name and the layer, and needs quantize")
    report, known = Report(), []
    for prefix, component in _components(model):
        label = prefix or type(component).__name__
        try:
            known.append((prefix, label, component, *_fusions_for(component)))
        except LookupError as error:
            report.skipped[label] = str(error)
        else:
            if quantize is not None:
                check_quantizable(label, component)
    for prefix, label, component, fusions, parts in known:
        unseen = {stock for stock in fusions if not hasattr(stock, "from_pretrained")}  # no whole models
        for name, module, stock in _targets(prefix, component, fusions):
            if stock in unseen:
                vars(module)[UNREHEARSED] = True
                unseen.remove(stock)
            if attention is not None and fusions[stock].attends:
                vars(module)[PRECISION] = attention
            if reason := _patch(module, stock, fusions[stock], parts):
                report.skipped[name or label] = reason
            else:
                lossy = ", 8-bit attention" if vars(module).get(PRECISION) == "8bit" else ""
                report.fused[name or label] = fusions[stock].summary + lossy
        if attention == "8bit" and not any(fusion.attends for fusion in fusions.values()):
            report.skipped[f"{label}'s attention"] = "it is causal, which 8-bit attention is not"
        report.skipped |= dict(foreign_layers(prefix, component, fusions))
        if quantize is not None:
            quantize_blocks(prefix, component, fusions, quantize, filter, report)
        stack_siblings(component)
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


def _fusions_for(component: nn.Module) -> tuple[dict[type, Fusion], Parts]:
    """Raises LookupError, with the reason, if there are none that can be trusted."""
    sources = {cls.__module__ for module in component.modules() for cls in type(module).__mro__}
    fusions: dict[type, Fusion] = {}
    parts: dict[type, frozenset[str]] = {}
    for source in sorted(sources & FAMILIES.keys()):
        library = import_module(source.partition(".")[0])
        if Version(library.__version__).release < Version(oldest := OLDEST[library.__name__]).release:
            raise LookupError(f"needs {library.__name__} {oldest} or later, found {library.__version__}")
        try:
            own = import_module(f"{__name__}.{FAMILIES[source]}").FUSIONS
        except (ImportError, AttributeError) as error:
            raise LookupError(f"the adapter does not fit {library.__name__} {library.__version__}: {error}") from error
        fusions |= own
        parts |= verify(FAMILIES[source], own)
    if not fusions:
        raise LookupError(f"there is no adapter for {type(component).__name__}")
    return fusions, parts


def _stock_class(module: nn.Module, fusions: dict[type, Fusion]) -> type | None:
    return next((cls for cls in type(module).__mro__ if cls in fusions), None)


def _targets(prefix: str, component: nn.Module, fusions: dict[type, Fusion]) -> Iterator[tuple[str, nn.Module, type]]:
    in_blocks: set[nn.Module] = set()
    for name, module in component.named_modules(prefix=prefix):
        if (stock := _stock_class(module, fusions)) and (module in in_blocks or not fusions[stock].in_block):
            in_blocks.update(module.children())
            yield name, module, stock


def _patch(module: nn.Module, stock: type, fusion: Fusion, parts: Parts) -> str | None:
    """Returns the reason if the module will go on running its own code."""
    if type(module) is not stock:
        return f"{type(module).__name__} is a subclass of {stock.__name__} and may compute something else"
    if part := unknown_part(module, parts):
        return f"it has {part}, which the adapter does not know"
    if not patching.install(module, fusion):
        return "other code has replaced its forward"
    if obstacle := fusion.obstacle(module):
        return f"runs its stock code while {obstacle}"
    return None
