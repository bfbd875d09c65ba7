"""Which workers serve the model that a request names."""

import fnmatch
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from coda.errors import UserError
from coda.gateway.request.protocols import ApiError
from coda.gateway.workers.worker import Worker

logger = logging.getLogger(__name__)

_MAX_NAMES_IN_ERROR = 20


class Model(NamedTuple):
    name: str
    """The same for all names of one model, which share their KV. An adapter has its own."""
    workers: list[Worker] | None
    """None means all workers."""
    listed_as: str = ""


ANY_MODEL = Model("", None)


class Alias(NamedTuple):
    name: str
    pattern: re.Pattern[str]
    target: str
    """Empty if the alias means the fleet's only model."""


def parse_alias(text: str) -> Alias:
    """From `NAME=MODEL`, or `NAME` alone. Only `*` is special in a name."""
    name, has_target, target = (part.strip() for part in text.partition("="))
    if not name or (has_target and not target):
        raise UserError(f"{text!r} is not an alias. Write it like 'claude-*=MODEL'.")
    pattern = fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", name))
    return Alias(name, re.compile(pattern), target)


class Catalog:
    """Built from the workers' `/v1/models`. A worker that is down keeps what it listed last."""

    def __init__(self, workers: Sequence[Worker], aliases: Sequence[str]) -> None:
        self._workers = workers
        self._aliases = sorted(map(parse_alias, aliases), key=lambda alias: "*" in alias.name)
        self._models: dict[str, Model] = {}
        self._common: Model | None = ANY_MODEL
        """The model that all workers share, if any. Requests for unlisted names go to it."""

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def refresh(self) -> None:
        """Call this when the workers, or their lists, have changed."""
        servers: dict[str, list[Worker]] = {}
        main_names: dict[str, set[str]] = {}
        for worker in self._workers:
            for name, card in worker.models.items():
                servers.setdefault(name, []).append(worker)
                main_name = name if card.get("parent") else next(iter(worker.models))
                main_names.setdefault(name, set()).add(main_name)
        unlisted = [worker for worker in self._workers if not worker.models]
        num_listed = len(self._workers) - len(unlisted)
        common = [name for name, workers in servers.items() if len(workers) == num_listed]
        if servers.keys() != self._models.keys():
            logger.info("The workers serve %r.", list(servers))
        self._models = {
            name: Model(
                main_names[name].pop() if len(main_names[name]) == 1 else name,
                None if name in common else workers + (unlisted if common else []),
                name,
            )
            for name, workers in servers.items()
        }
        self._common = self._models[common[0]] if common else None if servers else ANY_MODEL

    def served_name(self, name: str) -> str:
        """The name to send to the workers. A name that they list is never treated as an alias."""
        if name not in self._models:
            for alias in self._aliases:
                if alias.pattern.match(name):
                    return alias.target or (self._common and self._common.listed_as) or name
        return name

    def listed(self, name: str) -> Model | None:
        return self._models.get(name)

    def find(self, served_name: str) -> Model:
        if model := self._models.get(served_name) or self._common:
            return model
        names = ", ".join(self.names[:_MAX_NAMES_IN_ERROR])
        if not served_name:
            raise ApiError(400, f"The request names no model. Choose one of: {names}.")
        raise ApiError(
            404,
            f"The model {served_name!r} is not served here. Choose one of: {names}.",
            code="model_not_found",
        )

    def workers_of(self, model: Model) -> Sequence[Worker]:
        """The model's current workers. They may have changed while a request was waiting."""
        current = self._models.get(model.listed_as) if model.listed_as else ANY_MODEL
        return (current.workers or self._workers) if current else ()

    def cards(self) -> list[dict[str, Any]]:
        """For `/v1/models`: each model, with its shortest window, and each alias without a `*`."""
        cards: dict[str, dict[str, Any]] = {}
        for worker in self._workers:
            for name, card in worker.models.items():
                if name not in cards or window_of(card) < window_of(cards[name]):
                    cards[name] = card
        for alias in self._aliases:
            if "*" not in alias.name and (target := cards.get(self.served_name(alias.name))):
                cards.setdefault(alias.name, target | {"id": alias.name})
        return list(cards.values())


def window_of(card: dict[str, Any]) -> float:
    window = card.get("max_model_len")
    return window if isinstance(window, int) else float("inf")
