"""Every command of the guide, as it is written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.tables import read_table

pytestmark = pytest.mark.real
CHECKOUT = Path(__file__).parents[2]


def test_the_guide(tmp_path):
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    script = "".join(
        re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/guides/guide.md").read_text(), re.DOTALL)
    )
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-e", "-c", script], cwd=tmp_path, env=env, text=True)
    labelled = read_table(tmp_path / "labelled.csv")
    assert [(row["id"], row["output"]) for row in labelled[:2]] == [("001", "positive"), ("002", "negative")]
    assert read_table(tmp_path / "orders.parquet")[0]["output_quantity"] == 3
    assert {len(row["output"]) for row in read_table(tmp_path / "vectors.parquet")} == {384}
    assert "shared prefixes save" in printed and "Passed" in printed and re.search(r"everyday.*acc", printed)
