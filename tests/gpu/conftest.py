from dataclasses import replace

import numpy as np
import pytest
from triton.runtime import interpreter

from isobatch.kernels.gpu.kernels import GpuKernels


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Half its time goes to patching the language again for each call, and to checks that it then ignores."""
    builder, call, patched = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__, set()

    def once(function, *args, **keywords):
        if function in patched or function.fn.__module__.startswith("isobatch"):
            return function.rewrite()(*args, **keywords)
        patched.add(function)
        return call(function, *args, **keywords)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", once)


@pytest.fixture(params=["f32", "bf16", "int8"])
def each(request):
    return GpuKernels(request.param)


@pytest.fixture
def gpu():
    return GpuKernels("bf16")


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)
