#!/usr/bin/env python3
"""Set `isobatch plan` beside a real run of each Batch file. Any other options go to both commands."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    args, options = parser.parse_known_args()
    for file in args.files:
        plan = json.loads(subprocess.check_output(["isobatch", "plan", file, "--json", *options]))
        with tempfile.TemporaryDirectory() as folder:
            written = ["-o", Path(folder, "out.jsonl"), "--summary", summary := Path(folder, "summary.json")]
            job = subprocess.Popen(["isobatch", "run", file, *written, *options], stderr=subprocess.DEVNULL)
            memory = 1024 * os.wait4(job.pid, 0)[2].ru_maxrss
            seconds = json.loads(summary.read_text())["seconds"]
        planned = plan["seconds"]
        print(
            f"{file.stem}: planned {planned:.1f} s, took {seconds:.1f} s ({planned / seconds - 1:+.0%}); "
            f"planned {plan['memory_bytes'] / 1e9:.2f} GB, took {memory / 1e9:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
