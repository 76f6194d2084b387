"""scripts/gpu-check, at its small size: orchestrator on the simulated GPU, the peers on the CPU."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT


def table(*words):
    """Its status, and each row's cells by its check."""
    command, env = [ROOT / "scripts/gpu-check", "--small", *words], {"PYTHON": sys.executable}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    print(done.stderr)
    header, _, *rows = ([c.strip() for c in ln.split("|")[1:-1]] for ln in done.stdout.splitlines())
    return done.returncode, [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.long
@pytest.mark.timeout(600)
def test_every_row_is_measured():
    status, rows = table()
    assert status == 0
    assert [row["Check"][:2] for row in rows[:5]] == ["1.", "2.", "3.", "3.", "4."]
    assert float(rows.pop()["Ratio"]) > 0
    for row in (*rows[:5], rows[-1]):
        assert float(row["Ratio"]) > 0 and row["Replayed"] == "yes"
    assert rows[-2]["Ours"] == "1 passed"


def test_a_side_that_fails_says_so_and_the_others_go_on(tmp_path):
    status, rows = table("--only", "fast", "large", "--cifar", tmp_path, "--seconds", "45")
    fast, machine, large = rows
    assert status == 1 and fast["Met"] == "FAILED" and not fast["Ratio"]
    assert fast["Ours"].startswith("FAILED") and fast["Peer"].startswith("FAILED")
    assert machine["Check"] == "Machine" and "--only large" in large["Ours"]
