import logging
import os

import pytest

pytest_plugins = ["tests.run_fixtures"]

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OMP_NUM_THREADS="1",
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded(request):
    import torch

    from freetf.devices import count_gpus

    if request.node.get_closest_marker("gpu") and not count_gpus():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plain_logging(monkeypatch):
    """A command that ran in this process took over the logger, which would hide later records from caplog."""
    logger = logging.getLogger("freetf")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
