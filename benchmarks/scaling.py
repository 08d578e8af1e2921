#!/usr/bin/env python3
"""How the CPU engine's speed grows with its threads, on random weights of Granite's shape."""

import argparse
import tempfile
from pathlib import Path

from isobatch.bench.measure import measure
from isobatch.bench.random_model import granite_fields, write_random_model
from isobatch.bench.workloads import write_workloads
from isobatch.loading.options import EngineOptions
from isobatch.machine import cpu_name, usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1.0, help="Under 1 it shrinks the model.")
    parser.add_argument("--scale", type=float, default=0.25, help="Sizes the workloads.")
    parser.add_argument("--precision", nargs="+", default=["int8", "bf16"])
    parser.add_argument("--threads", nargs="+", type=int, help="Default: all cores, half of them, and so on.")
    given, cores = parser.parse_args(), usable_cores()
    counts = given.threads or [cores >> i for i in range(max(cores.bit_length() - 1, 1))]
    print(f"{cpu_name()}, {cores} cores")
    with tempfile.TemporaryDirectory() as name:
        model, fields = Path(name, "model"), granite_fields(given.size)
        write_random_model(model, fields)
        workloads = write_workloads(Path(name), fields["vocab_size"], given.scale)
        files = [file for file in workloads if file.stem in ("generate", "read")]
        for precision in given.precision:
            digests = set()
            for threads in counts:
                options = EngineOptions(precision=precision, threads=threads, device="cpu")
                report = measure(files, str(model), None, options)
                digests.add(tuple(each.digest for each in report.workloads))
                times = ", ".join(
                    f"{t.name} {t.seconds:.2f} s ({t.ceiling_seconds / t.seconds:.0%} of the ceiling)"
                    for t in report.workloads
                )
                print(f"{precision}, {report.isa}, {threads} threads: {times}")
            if len(digests) > 1:
                raise SystemExit(f"The number of threads changed the results in {precision}.")
            print(f"{precision}: digests", *(digest[:16] for digest in digests.pop()))


if __name__ == "__main__":
    main()
