"""From a public function to a kernel: back-end choice, torch op registration, and the cheap path for repeated calls."""

from interfuse.dispatch.op import Op, Output, use_backend
from interfuse.dispatch.recorded import RecordedOp, is_recording
from interfuse.dispatch.views import ViewOp

__all__ = ["Op", "Output", "RecordedOp", "ViewOp", "is_recording", "use_backend"]
