import os

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("unit", derandomize=True, database=None, deadline=None, max_examples=20)
hypothesis.settings.load_profile("unit")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before torch has a reason to import Triton


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path_factory):
    """No test reads or writes the user's tuning records, or follows the user's choice of backend."""
    monkeypatch.setenv("MAMBATILE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("MAMBATILE_OPERATORS", "")
    monkeypatch.delenv("MAMBATILE_BACKEND", raising=False)
    monkeypatch.delenv("MAMBATILE_TUNE", raising=False)


@pytest.fixture(autouse=True)
def nothing_prepared():
    """A prepared call would not ask a policy or a toolchain that a test puts in place."""
    from mambatile.ssd.backends import dispatch  # after TRITON_INTERPRET is set

    dispatch.prepared.clear()
