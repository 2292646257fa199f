"""What Inductor needs before it compiles an op that writes into a view."""

from importlib import import_module
from typing import Any

import torch

from interfuse.backends import run_while_tracing


@run_while_tracing
def teach_symbolic_offsets() -> bool:
    """It has no rule for a view's offset where that depends on a dynamic size, and takes it for 0."""
    lowering: Any = import_module("torch._inductor.lowering")

    @lowering.register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)
    def offset_as_traced(view: object) -> object:
        offset = lowering.V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    return True
