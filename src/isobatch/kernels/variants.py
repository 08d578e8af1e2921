"""Choosing among the CPU kernel variants."""

import functools
import logging
import os

from isobatch.errors import SetupError, excerpt
from isobatch.kernels import _native

log = logging.getLogger(__name__)


@functools.cache
def usable_variants() -> tuple[str, ...]:
    """The variants that this CPU runs with the portable one's bits, fastest first."""
    expected = _native.self_check("portable")
    usable = []
    for name in _native.supported_variants():
        if differing := [kernel for kernel, _ in set(_native.self_check(name)) - set(expected)]:
            log.warning(
                "Not using the %s kernels: on this CPU they round %s differently.", name, min(differing)
            )
        else:
            usable.append(name)
    return tuple(usable)


def choose_variant() -> str:
    usable = usable_variants()
    name = os.environ.get("ISOBATCH_ISA") or usable[0]
    if name not in usable:
        raise SetupError(f"ISOBATCH_ISA is {excerpt(name)}, but this CPU can run only {', '.join(usable)}.")
    return name
