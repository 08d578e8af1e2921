#!/usr/bin/env python3
"""Trace jobs on one core as if it were many: their serial part, their longest tasks, and the time to expect.

    many_cores.py FILE... [--threads 2 16 64] [--precision int8]

Each kernel cuts its work for that many threads, and the tasks are run one by one and timed. The prediction
is the serial time, plus each call's last task if tasks go to the first free thread, plus a barrier for each
call. It leaves out memory bandwidth and traffic between cores, so it is an upper limit on speed.
"""

import argparse
import tempfile
import time
from pathlib import Path

from isobatch.backends import executor_of, open_service
from isobatch.files.places import place_of
from isobatch.jobs.inputs.batch_file import BatchFile
from isobatch.jobs.job import Job, run_job
from isobatch.loading.options import EngineOptions
from isobatch.protocol.dialects.chat_template import DEFAULT_DATE
from isobatch.protocol.service import Service

# Assumed, for waking spinning threads and hearing back from them.
BARRIER_SECONDS = 3e-6


def traced(service: Service, file: Path, threads: int) -> str:
    job = Job(input=place_of(file), model=service.model, overwrite=True, progress=False)
    kernels, counters = service.engine.model.kernels, service.engine.counters
    service.clear()
    with tempfile.TemporaryDirectory() as folder:
        start, before = time.perf_counter(), counters.steps
        kernels.start_trace(threads)
        run_job(job, place_of(Path(folder, "out")), lambda *_: executor_of(service))
        calls, work, longest, span = kernels.end_trace()
        serial, steps = time.perf_counter() - start - work, counters.steps - before
    predicted = serial + span + calls * BARRIER_SECONDS
    return (
        f"{file.stem}, {threads} threads: {predicted:.2f} s, {(serial + work) / predicted:.1f}x one core. "
        f"A step of {1e3 * predicted / steps:.1f} ms is {serial / predicted:.1%} serial, "
        f"and its calls' longest tasks are {longest / predicted:.0%} of it."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 16, 64])
    parser.add_argument("--precision", default="int8")
    args = parser.parse_args()
    model = BatchFile(place_of(args.files[0])).usual_model()
    for threads in args.threads:
        options = EngineOptions(precision=args.precision, threads=threads, device="cpu")
        service = open_service(model, None, options, DEFAULT_DATE)
        for file in args.files:
            print(traced(service, file, threads), flush=True)


if __name__ == "__main__":
    main()
