"""The GitHub Actions workflow."""

import subprocess

from tests.deploy import programs

pytestmark = programs.NEEDS_TOOLS


def test_actionlint_accepts_the_workflow():
    command = programs.build_command("actionlint", programs.ROOT / ".github/workflows/ci.yaml")
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
