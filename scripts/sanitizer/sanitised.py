"""A pytest plugin that refuses to run unless the sanitizer is watching, here and in a subprocess."""

import ctypes
import subprocess
import sys


def check() -> None:
    from isobatch.kernels import _native, memory

    is_poisoned = ctypes.CDLL(None)["__asan_address_is_poisoned"]
    arena = memory.Arena()
    # Only the sanitised module's results have a fence after them.
    arrays = {
        f"a result of {_native.__file__}": _native.rotary_frequencies(10.0, 32),
        "a matrix": arena.take(64),
        "a cache": memory.staggered(4 << 20, 1),
    }
    for name, array in arrays.items():
        end = array.ctypes.data + array.nbytes
        if is_poisoned(ctypes.c_void_p(end - 1)) or not is_poisoned(ctypes.c_void_p(end)):
            raise SystemExit(f"The sanitizer would miss an overrun of {name}.")


def pytest_sessionstart() -> None:
    check()
    subprocess.run([sys.executable, __file__], check=True)


if __name__ == "__main__":
    check()
