import subprocess
import sys
from pathlib import Path

import pytest

from coda.settings import home

NPM_PACKAGES = ("@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3", "opencode-ai@1.19.5")
PYPI_PACKAGES = ("mini-swe-agent==2.4.6",)
FOLDER = home() / "test-clients"  # Read before the tests get a home of their own.


@pytest.fixture(scope="session")
def programs():
    """The folders that hold the makers' own builds, installed once outside the tree."""
    npm, python, installed = FOLDER / "npm", FOLDER / "python/bin/python", FOLDER / "installed"
    wanted = "\n".join((*NPM_PACKAGES, *PYPI_PACKAGES))
    if not installed.exists() or installed.read_text() != wanted:
        uv = Path(sys.executable).with_name("uv")
        uv = uv if uv.exists() else "uv"
        for command in (
            ["npm", "install", "--no-audit", "--no-fund", "--prefix", npm, *NPM_PACKAGES],
            [uv, "venv", "--allow-existing", "--python", sys.executable, python.parents[1]],
            [uv, "pip", "install", "--compile-bytecode", "--python", python, *PYPI_PACKAGES],
        ):
            subprocess.run(command, check=True)
        installed.write_text(wanted)
    return [npm / "node_modules/.bin", python.parent]
