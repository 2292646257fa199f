"""What a benchmark found."""

from dataclasses import dataclass, field

OURS, CEILING, EAGER, COMPILED = "interfuse", "copy ceiling", "eager", "torch.compile"


@dataclass
class Measurement:
    seconds: float | None = None
    max_error: float | None = None
    mean_error: float | None = None
    relative_error: float | None = None  # of a model's output against stock's, in the L2 norm
    glue_seconds: float | None = None  # of a step, in kernels that are neither matmuls nor attention
    peak_bytes: int | None = None
    failure: str | None = None


@dataclass
class Result:
    name: str
    bytes_moved: int | None = None
    flops: int | None = None
    contenders: dict[str, Measurement] = field(default_factory=dict)

    def seconds(self, contender: str) -> float | None:
        return self.contenders[contender].seconds if contender in self.contenders else None
