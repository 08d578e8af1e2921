"""`isobatch info`."""

import json

from isobatch.cli import options


def info(as_json: options.Json = False) -> None:
    """Show the kernel variant, the device, the memory and the numerics version."""
    from importlib.metadata import version

    from isobatch import machine
    from isobatch.kernels.numerics import latest_version
    from isobatch.kernels.variants import choose_variant, usable_variants
    from isobatch.loading.devices import UNPROVEN, obstacle
    from isobatch.models.registry import FAMILIES

    facts = {
        "version": version("isobatch"),
        "numerics_version": latest_version(),
        "isa": choose_variant(),
        "available_isas": list(usable_variants()),
        "device": "cpu",
        "why_no_gpu": obstacle("bf16") or UNPROVEN,
        "threads": machine.usable_cores(),
        "memory_bytes": machine.total_memory(),
        "available_memory_bytes": machine.available_memory(),
        "model_types": list(FAMILIES),
    }
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    print(f"isobatch {facts['version']}, numerics version {latest_version()}")
    print(f"kernels  {facts['isa']} (this CPU runs {', '.join(usable_variants())})")
    print(f"device   {facts['device']}, since {facts['why_no_gpu']}")
    print(f"threads  {facts['threads']}")
    print(f"memory   {machine.available_memory() / 1e9:.1f} GB free of {machine.total_memory() / 1e9:.1f} GB")
    print(f"models   {', '.join(FAMILIES)}")
