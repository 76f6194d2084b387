"""Tests in bare/ also run without tests/conftest.py, Ray, MLflow and Hydra."""

import pytest
import torch


@pytest.fixture(autouse=True)
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device; scripts/test-gpu runs this where there is one")


@pytest.fixture(scope="module")
def ray_installed():
    pytest.importorskip("ray", reason="Ray is not installed")
