import numpy as np
import pytest

from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.kernels.variants import usable_variants


@pytest.fixture(params=[(p, isa) for p in ("f32", "bf16", "int8") for isa in usable_variants()], ids="-".join)
def cpu(request):
    precision, isa = request.param
    return CpuKernels(numerics_of(precision), 2, isa)


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
