"""A short run of the soak benchmark."""

import json
import subprocess
import sys
from pathlib import Path


def test_a_crowd_and_a_kill_lose_no_row_and_no_page(tiny):
    script = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    done = subprocess.run([sys.executable, script, tiny, "--seconds", "15"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (report["stray_rows"], report["pages_in_use"], report["faults_logged"]) == (0, 0, 0)
    assert report["batch_rows"] > 0 and report["most_added_mib"] < 512 and len(report["p99_seconds"]) == 2
    assert (
        {"200", "400", "hung up"}
        <= report["replies"].keys()
        <= {"200", "400", "409", "413", "429", "cut off", "hung up"}
    )
