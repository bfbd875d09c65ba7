"""Fixtures that several packages' tests share."""

import logging
import os

import pytest
from hypothesis import settings

from testkit import tiny_model as tiny

os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
# A forked engine core need not import vLLM again, which saves a third of a server's start.
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that wait by spinning crawl beside other work.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `-n`, engines start in one process only, and first: that lane is the longest."""
    items.sort(key=lambda item: not item.get_closest_marker("live"))
    for item in items:
        group = "engines" if item.get_closest_marker("live") else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if needs := {part for mark in item.iter_markers("needs") for part in mark.args}:
        from coda.engine.compat import support

        if off := needs & support.off().keys():
            pytest.skip(f"off on this release of vLLM: {', '.join(sorted(off))}")


@pytest.fixture(scope="module", autouse=True)
def _own_home(tmp_path_factory):
    """No test reads or writes the user's profiles, or is priced by another module's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CODA_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def _warnings_are_logged():
    """Importing vLLM's API server raises the root logger's level to ERROR."""
    logging.getLogger().setLevel(logging.WARNING)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return str(tiny.write(tmp_path_factory.mktemp("tiny-model")))


@pytest.fixture
def coda_log(caplog):
    """The lines that Coda's plugin logs."""
    logger = logging.getLogger("coda.worker")
    logger.addHandler(caplog.handler)
    yield lambda: [r.getMessage() for r in caplog.records if r.name == "coda.worker"]
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def start_engine():
    """`with start_engine(model, flags...) as engine`: real vLLM in this process, one at a time."""
    from tests.engine.live import engine_in_process

    return engine_in_process
