"""Workers from a DNS name or a file."""

import asyncio
import socket

import pytest

from coda.errors import UserError
from coda.gateway.net.files import ListFile
from coda.gateway.net.link import parse_address
from coda.gateway.workers import discovery
from tests.gateway.mocks import gateway_before, running, until


def urls(rig):
    return {worker.link.url for worker in rig.gateway.workers}


async def test_workers_follow_the_name_and_outlast_failed_lookups(monkeypatch, caplog):
    answers = asyncio.Queue()

    async def resolve(host):
        assert host == "workers.test"
        answer = await answers.get()
        answers.task_done()
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def answer(*found):
        for one in found:
            answers.put_nowait(one)
        await answers.join()

    monkeypatch.setattr(discovery, "resolve", resolve)
    answers.put_nowait(socket.gaierror("not yet"))
    async with running(2) as (first, fixed), running([first.sibling("127.0.0.2")]) as (second,):
        config = {"workers": [fixed.url], "worker_dns": [f"http://workers.test:{first.port}"]}
        async with gateway_before([first, second, fixed], **config) as rig:
            assert urls(rig) == {fixed.url}
            await answer([first.host, second.host])
            await rig.gateway.wait_ready(3)
            assert {(await rig.round(session=name)).worker for name in "abc"} == {*rig.workers}
            caplog.clear()
            await answer(socket.gaierror("no such name"), [], TimeoutError())
            assert rig.available == [True] * 3
            assert sum("Cannot look up workers.test" in m for m in caplog.messages) == 1
            await answer([second.host])
            await until(lambda: urls(rig) == {fixed.url, second.url})


async def test_the_systems_resolver_finds_localhost_once():
    async with running(1) as (worker,):
        config = {"workers": [], "worker_dns": [f"http://localhost:{worker.port}/v1"]}
        async with gateway_before([worker], **config) as rig:
            assert urls(rig) == {worker.url}


def test_ipv6_address_gets_its_brackets():
    assert parse_address("https://workers/a/v1").at("::1") == "https://[::1]:443/a"


async def test_workers_follow_the_file_and_outlast_a_bad_one(tmp_path, caplog):
    path = tmp_path / "workers"
    async with running(2) as (first, second):
        path.write_text(f"# Rack 1\n{first.url}\n")
        config = {"workers": [], "worker_file": ListFile(path, "--worker-file")}
        async with gateway_before([first, second], **config) as rig:
            for text, cause in {
                "": "lists no worker",
                second.url[:-1]: "half written",
                f"{second.url}\nlocalhost:1\n": "Line 2 of",
                None: "Cannot read",
            }.items():
                path.unlink() if text is None else path.write_text(text)
                await until(lambda cause=cause: cause in caplog.text)
                assert (urls(rig), rig.available) == ({first.url}, [True])
            path.write_text(f"{second.url}\r\n{second.url}/v1\r\n")
            await until(lambda: urls(rig) == {second.url} and all(rig.available))
            assert (await rig.round()).worker is second


async def test_file_may_begin_empty_and_a_cut_line_is_still_refused(tmp_path, caplog):
    path = tmp_path / "workers"
    path.touch()
    async with running(1) as (worker,):
        config = {"workers": [], "worker_file": ListFile(path, "--worker-file")}
        async with gateway_before([worker], **config) as rig:
            path.write_text(worker.url)
            await until(lambda: "half written" in caplog.text)
            assert not urls(rig)
            path.write_text(worker.url + "\n")
            await until(lambda: urls(rig) == {worker.url})


async def test_file_of_too_many_workers_is_refused(tmp_path):
    path = tmp_path / "workers"
    path.write_text("no URL\n" * (discovery.MAX_LISTED_WORKERS + 1))
    with pytest.raises(UserError, match="over 1024 workers"):
        async with gateway_before([], worker_file=ListFile(path, "--worker-file")):
            pass
