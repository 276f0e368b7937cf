import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def skip_absent_backend(request):
    """The GPU tests run with nothing but torch, triton and pytest installed."""
    if "gpu" in request.keywords and "torchao" in request.node.name:
        pytest.importorskip("torchao")
