"""From IR to code in this process, by way of a cache on disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any
from uuid import uuid4

import llvmlite.binding as llvm

from interfuse.backends.cpu.targets import Target, host_architecture
from interfuse.backends.cpu.vectors import trace

_UNNAMED = "interfuse_function"
_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "instruction_combine", "simplify_cfg")
_lock = Lock()


@cache
def _machine(architecture: str, features: tuple[str, ...]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = llvm.get_process_triple() if architecture == host_architecture() else f"{architecture}-unknown-linux-gnu"
    flags = ",".join(f"+{feature}" for feature in features)
    return llvm.Target.from_triple(triple).create_target_machine("generic", flags, opt=2, jit=True)


@cache
def _engine() -> Any:
    machine = _machine.__wrapped__(host_architecture(), ())  # the engine takes it over
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def lower(source: str, target: Target, assembly: bool = False) -> Any:
    """An object file, or its text. Kernels are traced as they should run, so few passes are worth their time."""
    machine, module = _machine(target.architecture, target.features), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("INTERFUSE_CACHE") or Path(shared, "interfuse"))


def _cached_object(name: str, source: str, target: Target) -> bytes:
    """A file starts with a digest, so a damaged one is compiled again. A cache that cannot be written is skipped."""
    path = cache_folder() / name
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == sha256(stored[32:]).digest():
            return stored[32:]
    code = lower(source, target)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}.tmp")
        draft.write_bytes(sha256(code).digest() + code)
        draft.replace(path)
    return code


def compile_function(body: Callable[..., Any], arguments: int, target: Target) -> int:
    """The address of a traced function. It is named after all that it was made from, so no stored code is stale."""
    source = trace(_UNNAMED, body, arguments)
    recipe = source, _PASSES, target.features, llvm.get_process_triple(), llvm.llvm_version_info
    name = f"kernel_{sha256(repr(recipe).encode()).hexdigest()[:40]}"
    with _lock:
        engine = _engine()
        if not engine.get_function_address(name):
            code = _cached_object(name, source.replace(_UNNAMED, name), target)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        return engine.get_function_address(name)
