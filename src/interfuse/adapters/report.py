"""What `accelerate` did."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    fused: dict[str, str] = field(default_factory=dict)  # module name -> what it now does in fused kernels
    skipped: dict[str, str] = field(default_factory=dict)  # module name -> why it was left alone

    def __str__(self) -> str:
        lines = [f"Fused {len(self.fused)} modules" if self.fused else "Nothing was fused", *_grouped(self.fused)]
        if self.skipped:
            lines += [f"Left {len(self.skipped)} alone", *_grouped(self.skipped)]
        return "\n".join(lines)


def _grouped(notes: dict[str, str]) -> list[str]:
    """One line for the modules whose names differ only in their block's number."""
    groups = Counter((re.sub(r"\.\d+(?=\.|$)", ".*", name, count=1), note) for name, note in notes.items())
    width = max((len(name) for name, _ in groups), default=0)
    return [f"  {count:3} x {name:{width}}  {note}" for (name, note), count in groups.items()]
