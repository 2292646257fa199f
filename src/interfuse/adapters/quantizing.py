"""Replacing the linear layers of a model's blocks with quantized ones."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from torch import Tensor, nn

from interfuse.adapters.patching import Fusion
from interfuse.adapters.report import Report
from interfuse.formats import MAX_ROW_WIDTH, fitting_format
from interfuse.nn import Linear
from interfuse.nn.bare import is_bare
from interfuse.nn.offloading import is_group_offloaded
from interfuse.nn.stacking import stack

Filter = Callable[[str, nn.Linear], bool]

# Siblings that read one input, in the order in which the adapters list them.
_TOGETHER = (
    ("to_q", "to_k", "to_v", "to_gate"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("gate", "up"),
    ("w1", "w3"),
)


def check_quantizable(label: str, component: nn.Module) -> None:
    for module in component.modules():
        if is_group_offloaded(module) or any(weight.is_meta for weight in module.parameters(recurse=False)):
            raise ValueError(f"{label} is offloaded or has no weights yet; load it, quantize it, and then offload it")


def _candidates(prefix: str, component: nn.Module, fusions: dict[type, Fusion]) -> Iterator[tuple[str, nn.Module, str]]:
    """Each layer's full name, its block, and its path there. Holding no layer lets each be freed as it is replaced."""
    blocks = [(name, m) for name, m in component.named_modules(prefix=prefix) if type(m) in fusions]
    blocks = [(name, m) for name, m in blocks if fusions[type(m)].sensitive is not None]
    for name, block in blocks:
        sensitive = fusions[type(block)].sensitive or ()
        for path in [path for path, layer in block.named_modules() if isinstance(layer, nn.Linear)]:
            if set(path.split(".")).isdisjoint(sensitive) and "lora_" not in path:
                yield f"{name}.{path}".lstrip("."), block, path


def foreign_layers(prefix: str, component: nn.Module, fusions: dict[type, Fusion]) -> Iterator[tuple[str, str]]:
    """The blocks' linear layers that another library has quantized or sharded, each with a note for the report."""
    for name, block, path in _candidates(prefix, component, fusions):
        layer = block.get_submodule(path)
        kinds = [type(layer), *(type(weight) for weight in layer.parameters(recurse=False))]
        for kind in [kind for kind in kinds if kind not in (nn.Linear, Linear, nn.Parameter, Tensor)][:1]:
            yield name, f"{kind.__name__} is another library's, so the layer runs its own code"


def _obstacle(layer: Any) -> str | None:
    if isinstance(layer, Linear):
        return f"not quantized again: it is already in {layer.format}"
    if not is_bare(layer, nn.Linear) or not layer.weight.is_floating_point():
        return "not quantized: it is hooked, or is another library's layer"
    return f"not quantized: it is wider than {MAX_ROW_WIDTH}" if layer.in_features > MAX_ROW_WIDTH else None


def quantize_blocks(
    prefix: str, component: nn.Module, fusions: dict[type, Fusion], format: str, filter: Filter | None, report: Report
) -> None:
    """One layer at a time, so that memory never exceeds the model's by more than a layer."""
    for name, block, path in _candidates(prefix, component, fusions):
        layer: Any = block.get_submodule(path)
        if filter is not None and not filter(name, layer):
            continue
        fitting = fitting_format(format, layer.in_features)
        if not isinstance(layer, Linear) or layer.format != fitting:
            if obstacle := _obstacle(layer):
                report.skipped[name] = obstacle
                continue
            block.set_submodule(path, Linear.from_linear(layer, fitting))
        report.fused[name] = f"quantized to {fitting}"


def stack_siblings(component: nn.Module) -> None:
    modules = list(component.modules())
    if any(is_group_offloaded(module) for module in modules):
        return
    for module, names in product(modules, _TOGETHER):
        if len(layers := [child for name in names if (child := module._modules.get(name)) is not None]) > 1:
            stack(layers)
