"""From a public function to a kernel: back-end choice, torch op registration, and the cheap path for repeated calls."""

from interfuse.dispatch.op import Op, Output, use_backend

__all__ = ["Op", "Output", "use_backend"]
