"""A matmul and its epilogue. The specification is the composite form: torch's matmul, then the other ops."""

from interfuse.backends import Kernel, decline


def plan(*arguments: object) -> Kernel:
    return decline
