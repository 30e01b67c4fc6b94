"""Tests that take `device` run on a GPU, or with --mock on the mock driver and emulation.py."""

import os

import pytest
import torch

pytest_plugins = ["tap"]
collect_ignore = ["vllm_plugin"]  # it runs in a process of its own, as importing vLLM patches torch


def pytest_addoption(parser):
    parser.addoption("--mock", action="store_true", help="use the mock driver instead of a GPU")
    parser.addoption("--model", help="a pretrained model for test_pretrained.py, quantized by MLX")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu: the mock driver cannot stand in")
    if config.getoption("--mock"):
        import emulation

        emulation.install()


def pytest_collection_modifyitems(config, items):
    """The host suite has the tests that need no real GPU, and the gpu suite those that use one."""
    if config.getoption("--mock"):
        items[:] = [item for item in items if not item.get_closest_marker("real_gpu")]
    else:
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture(scope="session")
def mocked(request):
    return request.config.getoption("--mock")


@pytest.fixture(scope="session")
def device(mocked):
    if mocked:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        required = os.environ.get("MIRCUDA_REQUIRE_GPU") == "1"
        (pytest.fail if required else pytest.skip)("PyTorch finds no GPU")
    torch.cuda.init()
    return torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
