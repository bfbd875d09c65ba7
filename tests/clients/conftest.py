import subprocess
import sys
from pathlib import Path

import pytest

from coda.settings import home

NPM_PACKAGES = (
    "@anthropic-ai/claude-code@2.1.358",
    "@openai/codex@0.177.3",
    "opencode-ai@1.19.5",
    "@qwen-code/qwen-code@0.15.10",
    "cline@3.0.76",
)
# Each has an environment of its own, because Aider pins every dependency.
PYPI_PACKAGES = {"python": "mini-swe-agent==2.4.6", "aider": "aider-chat==0.86.2"}
FOLDER = home() / "test-clients"  # Read before the tests get a home of their own.


@pytest.fixture(scope="session")
def programs():
    """The folders that hold the makers' own builds, installed once outside the tree."""
    npm, installed = FOLDER / "npm", FOLDER / "installed"
    wanted = "\n".join((*NPM_PACKAGES, *PYPI_PACKAGES.values()))
    if not installed.exists() or installed.read_text() != wanted:
        uv = Path(sys.executable).with_name("uv")
        uv = uv if uv.exists() else "uv"
        commands = [["npm", "install", "--no-audit", "--no-fund", "--prefix", npm, *NPM_PACKAGES]]
        for name, package in PYPI_PACKAGES.items():
            commands += (
                [uv, "venv", "--allow-existing", "--python", sys.executable, FOLDER / name],
                [uv, "pip", "install", "--python", FOLDER / name / "bin/python", package],
            )
        for command in commands:
            subprocess.run(command, check=True)
        installed.write_text(wanted)
    return [npm / "node_modules/.bin", *(FOLDER / name / "bin" for name in PYPI_PACKAGES)]
