"""From a public function to a kernel: back-end choice, torch op registration, and the cheap path for repeated calls."""

from interfuse.dispatch.op import Op, Output, use_backend
from interfuse.dispatch.views import ViewOp

__all__ = ["Op", "Output", "ViewOp", "use_backend"]
