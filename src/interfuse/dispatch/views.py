"""An op that is another one, run on views of its tensors.

Making a few views takes as long as launching a kernel. So they are made to plan a call, and after that only if the
kernel asks for more than their addresses.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from interfuse.backends import Kernel
from interfuse.dispatch.op import Op, Options, Output
from interfuse.dispatch.plan import Tensors

Views = Callable[..., tuple[Tensors, Options]]
"""From an op's inputs, outputs and options to those of the op that does its work."""


class _Later(Sequence[Any]):
    def __init__(self, views: Views, tensors: Sequence[Any], options: Options) -> None:
        self.call = views, tensors, options

    @cached_property
    def made(self) -> Tensors:
        views, tensors, options = self.call
        return views(*tensors, *options)[0]

    def __getitem__(self, slot: Any) -> Any:
        return self.made[slot]

    def __len__(self) -> int:
        return len(self.made)


class ViewOp(Op):
    """`sources` names, for each tensor of `op`, the one that it is a view of, or None if it is absent."""

    def __init__(
        self, name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], options: str,
        check: Callable[..., tuple[Output | None, ...]], op: Op, views: Views, sources: Sequence[str | None],
    ) -> None:  # fmt: skip
        super().__init__(name, inputs, outputs, options, check)
        self.op, self.views = op, views
        self.sources = [name and (inputs + outputs).index(name) for name in sources]

    def _kernel(self, tensors: Tensors, options: Options) -> Kernel:
        viewed, inner_options = self.views(*tensors, *options)
        inner, views = self.op._kernel(viewed, inner_options), self.views
        places = [
            None if view is None else _place(view, tensors, slot)
            for view, slot in zip(viewed, self.sources, strict=True)
        ]

        def kernel(tensors: Sequence[Any], addresses: Sequence[int]) -> object:
            return inner(_Later(views, tensors, options), [addresses[at[0]] + at[1] if at else 0 for at in places])

        return kernel


def _place(view: Tensor, tensors: Tensors, slot: Any) -> tuple[int, int]:
    return slot, view.data_ptr() - tensors[slot].data_ptr()
