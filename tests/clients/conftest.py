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
LITELLM = "litellm[proxy]==1.108.22"
FOLDER = home() / "test-clients"  # Read before the tests get a home of their own.


def install_alone(package, folder):
    uv = Path(sys.executable).with_name("uv")
    uv = uv if uv.exists() else "uv"
    subprocess.run([uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "--python", folder / "bin/python", package], check=True)


@pytest.fixture(scope="session")
def litellm():
    install_alone(LITELLM, FOLDER / "litellm")
    return FOLDER / "litellm/bin/litellm"


@pytest.fixture(scope="session")
def programs():
    """The folders that hold the makers' own builds, installed once outside the tree."""
    npm, installed = FOLDER / "npm", FOLDER / "installed"
    wanted = "\n".join((*NPM_PACKAGES, *PYPI_PACKAGES.values()))
    if not installed.exists() or installed.read_text() != wanted:
        command = ["npm", "install", "--no-audit", "--no-fund", "--prefix", npm, *NPM_PACKAGES]
        subprocess.run(command, check=True)
        for name, package in PYPI_PACKAGES.items():
            install_alone(package, FOLDER / name)
        installed.write_text(wanted)
    return [npm / "node_modules/.bin", *(FOLDER / name / "bin" for name in PYPI_PACKAGES)]
