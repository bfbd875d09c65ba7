"""Finding workers through DNS names and a watched file."""

import asyncio
import logging
import socket

from coda.errors import UserError
from coda.gateway.config import GatewayConfig
from coda.gateway.net.files import ListFile
from coda.gateway.net.link import Address, parse_address
from coda.gateway.workers.pool import Pool

logger = logging.getLogger(__name__)

MAX_LISTED_WORKERS = 1024


async def resolve(host: str) -> list[str]:
    """A host with both kinds of address would count twice, so IPv6 is only a fallback."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = {str(address[0]) for *_, address in found}
    return sorted({address for address in addresses if ":" not in address} or addresses)


class Discovery:
    """Keeps the pool equal to the fixed workers plus each source's last good answer."""

    def __init__(self, config: GatewayConfig, pool: Pool) -> None:
        self._pool, self._timing, self._file = pool, config.timing, config.worker_file
        self._fixed = [parse_address(url).url for url in config.workers]
        if len(set(self._fixed)) < len(self._fixed):
            raise UserError("A worker is listed twice. Name each one once.")
        self._listed = _urls(self._file, self._file.lines) if self._file else []
        self._resolved: dict[Address, list[str]] = {
            parse_address(url): [] for url in config.worker_dns
        }
        self._failing: set[Address] = set()

    async def start(self) -> None:
        self._update()
        await asyncio.gather(*map(self._look_up, self._resolved))

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._file:
                tasks.create_task(self._file.watch(self._reload, self._timing.reload_interval_s))
            for name in self._resolved:
                tasks.create_task(self._watch_name(name))

    def _reload(self, lines: dict[int, str]) -> None:
        assert self._file
        if not lines:
            raise UserError(f"{self._file.path} lists no worker. Write a URL on each line.")
        self._listed = _urls(self._file, lines)
        self._update()

    async def _watch_name(self, name: Address) -> None:
        while True:
            await asyncio.sleep(self._timing.dns_interval_s)
            await self._look_up(name)

    async def _look_up(self, name: Address) -> None:
        try:
            async with asyncio.timeout(self._timing.health_timeout_s):
                addresses = await resolve(name.host)
            if not addresses:
                raise OSError("no address")
        except (OSError, UnicodeError) as error:
            if name not in self._failing:
                cause = str(error) or "timed out"
                logger.warning("Cannot look up %s (%s). Its last workers stay.", name.host, cause)
            self._failing.add(name)
            return
        self._failing.discard(name)
        urls = [name.at(address) for address in addresses]
        if urls != self._resolved[name]:
            self._resolved[name] = urls
            self._update()

    def _update(self) -> None:
        names = {url: name.host for name, urls in self._resolved.items() for url in urls}
        self._pool.set([*self._fixed, *self._listed, *names], names)


def _urls(file: ListFile, lines: dict[int, str]) -> list[str]:
    if len(lines) > MAX_LISTED_WORKERS:
        raise UserError(f"{file.path} lists over {MAX_LISTED_WORKERS} workers. Shorten it.")
    urls = []
    for number, line in lines.items():
        try:
            urls.append(parse_address(line).url)
        except UserError as error:
            raise UserError(f"Line {number} of {file.path}: {error}") from None
    return urls
