import importlib
from typing import NamedTuple

import pytest
import torch


class Backend(NamedTuple):
    package: str
    device: str
    dtype: torch.dtype

    def kernel(self, module, name):
        return getattr(importlib.import_module(f"{self.package}.{module}"), name)

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def assert_close(self, actual, expected):
        """`expected` is in float64."""
        error = (actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert error.max() < {torch.float32: 1e-5, torch.float16: 2e-3}.get(self.dtype, 1.5e-2)


def _backends():
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        yield pytest.param(Backend("baton.kernels", "cpu", dtype), id=f"cpu-{name}")
        gpu = Backend("baton.kernels", "cuda", dtype)
        yield pytest.param(gpu, id=f"gpu-{name}", marks=pytest.mark.gpu)
    yield pytest.param(Backend("baton.kernels.cuda", "cpu", torch.float32), id="interpreted")


@pytest.fixture(params=_backends())
def backend(request):
    if request.param.package.endswith("cuda"):
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("these kernels are compiled here: `make test-gpu` runs them")
    torch.manual_seed(0)
    return request.param
