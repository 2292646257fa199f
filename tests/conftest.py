"""One suite for every back end: on the GPU where there is one, otherwise in Triton's interpreter."""

import importlib.util
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

import interfuse as fuse
from interfuse import backends
from interfuse.adapters.repeating import forget_tapes
from interfuse.dispatch import Op

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON and not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    import interpreter_fixes

    interpreter_fixes.install()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers have a core each

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("INTERFUSE_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
# Over 10,000 cases a back end in test_properties.py, and other ones on each run unless --hypothesis-seed is given.
settings.register_profile(
    "stress",
    settings.get_profile("seeded"),
    derandomize=False,
    max_examples=int(os.environ.get("INTERFUSE_EXAMPLES", 2000)),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("huge")):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_tapes():
    """A tape would outlive a test's patches."""
    forget_tapes()


def forget_plans():
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("interfuse.ops"):
            for op in vars(module).values():
                if isinstance(op, Op):
                    op.forget_plans()


@pytest.fixture
def fresh_plans():
    """Before and after the test, and whenever it calls this."""
    forget_plans()
    yield forget_plans
    forget_plans()


@pytest.fixture
def attention_at_any_size(monkeypatch):
    monkeypatch.setattr("interfuse.ops.attention.SMALLEST_CALLS", {"16bit": (0, 0), "8bit": (0, 0)})


@pytest.fixture
def device(request):
    """The GPU if there is one, unless the back end under test is the CPU's."""
    backend = getattr(getattr(request.node, "callspec", None), "params", {}).get("backend")
    return torch.device("cuda" if HAS_GPU and backend != "cpu" else "cpu")


@pytest.fixture(params=["reference", "triton", "cpu"])
def backend(request, device):
    """Forces each back end in turn, and makes new tensors on the device under test."""
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    if request.param == "cpu" and (reason := backends.why_unavailable("cpu", device)):
        pytest.skip(reason)
    if request.param == "cpu" and any(request.node.get_closest_marker(name) for name in ("gpu", "huge")):
        pytest.skip("is for a GPU")
    with fuse.use_backend(request.param), device:
        yield request.param
