import os
import platform
import signal
from pathlib import Path

# torch draws other numbers from the same seed on CPUs with other vector instructions.
if platform.machine() == "x86_64":
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

import matplotlib
import pyro
import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.helpers")
matplotlib.use("Agg")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts out ignoring it
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_state():
    pyro.set_rng_seed(0)
    pyro.clear_param_store()
    pyro.enable_validation(True)  # torch's compiler turns it off for good


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public reference data that PYRO_AMORTIZE_DATA names."""
    if not os.environ.get("PYRO_AMORTIZE_DATA"):
        pytest.skip("PYRO_AMORTIZE_DATA is not set")
    return Path(os.environ["PYRO_AMORTIZE_DATA"])
