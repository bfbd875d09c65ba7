import socket
import sys

import pytest

from coda.errors import UserError
from coda.fleet import ray_start


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr("os.environ", {})


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UserError, match=r"needs Ray.*\.\[vllm,ray\]"), ray_start.connected("local"):
        pass


@pytest.mark.parametrize(
    "address", ["", "127.0.0.1", "ray://127.0.0.1:1", "127.0.0.1:x", "127.0.0.1:99999", ":1", "[:1"]
)
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(UserError, match="HOST:PORT"), ray_start.connected(address):
        pass


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UserError, match="No Ray cluster answers"), ray_start.connected(address):
            pass
