"""Coda's lines in a worker's log. `coda serve` shows the lines that carry this mark."""

import logging
import sys

from coda.wire import LOG_MARK

logger = logging.getLogger("coda.worker")
if not logger.handlers:
    _handler = logging.StreamHandler(sys.stderr)
    _handler.setFormatter(logging.Formatter(f"%(levelname)s {LOG_MARK} %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
