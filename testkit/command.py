"""The `coda` command in this process, for tests."""

import logging
import os
from unittest import mock

from typer.testing import CliRunner

from coda.cli.main import app


def coda(*words: object) -> str:
    """What the command prints. It runs in this process, so that vLLM is imported only once."""
    logging.disable(logging.WARNING)  # vLLM logs to standard output.
    try:
        with mock.patch.dict(os.environ):
            result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    finally:
        logging.disable(logging.NOTSET)
    assert result.exit_code == 0, result.output
    return result.stdout
