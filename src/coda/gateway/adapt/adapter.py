"""Decides whether a request is adapted, and how far.

One search of the raw body clears a request that needs nothing. What vLLM would move or drop without
an error is adapted before the request is sent. What it refuses is adapted once it has refused it,
so that a worker that can take a thing always gets it.
"""

import re
from collections.abc import Callable, Mapping
from enum import Flag, auto
from weakref import WeakKeyDictionary

from coda.gateway.adapt import instructions, items, media, overflow, settings, tools
from coda.gateway.adapt.conversation import Conversation
from coda.gateway.adapt.traits import Traits
from coda.gateway.calls import Call
from coda.gateway.config import Adaptation, GatewayConfig
from coda.gateway.net.client import Client
from coda.gateway.reporting.metrics import Metrics
from coda.gateway.request.identity import codex_request_kind
from coda.gateway.request.protocols import CONTEXT_OVERFLOW, ApiError, Protocol
from coda.gateway.workers.events import log_failure
from coda.gateway.workers.worker import Worker

_ENDPOINTS = ("chat", "responses", "messages", "count_tokens")
_MAX_RETRIES = 8
"""A refusal names one fault, and a request may have several."""
_MAX_REFUSAL_CHARS = 1024
# Types of content, of tools, of JSON schemas and of settings that never need a look. A type that
# is missing here only costs the time to decode the request.
_PLAIN_TYPES = (
    "text|function|tool_use|tool_result|string|message|input_text|output_text|function_call"
    "|function_call_output|thinking|reasoning|reasoning_text|summary_text|object|array|boolean"
    "|integer|number|null|ephemeral|custom_tool_call|custom_tool_call_output|namespace"
    "|web_search|tool_search|json_schema|json_object|auto|any|tool|none|enabled|disabled|adaptive"
    r"|clear_\w+"
)
# Inside a JSON string every quote is escaped, so the text of a prompt never matches.
_NOTABLE = re.compile(
    rb'"(?:role"\s*:\s*"(system|developer)"|type"\s*:\s*"(?!(?:%b)"))' % _PLAIN_TYPES.encode()
)
_FIRST_TURN = re.compile(rb'"role"\s*:\s*"(?:user|assistant|tool)"')


class _Suspects(Flag):
    """What is adapted besides that which the worker is known not to take."""

    NONE = 0
    UNKNOWN_TYPES = auto()
    LINKED_MEDIA = auto()
    ALL_MEDIA = auto()
    """For an image that cannot be read. The error does not say which one it is."""


# By a refusal's status, in the order in which they are tried. vLLM answers 500 if it cannot reach
# the host of an image.
_SUSPECTS = dict.fromkeys((400, 422, 501), tuple(_Suspects)) | {500: (_Suspects.LINKED_MEDIA,)}


class Adapter:
    """What all requests of one gateway share."""

    def __init__(self, config: GatewayConfig, metrics: Metrics) -> None:
        self.enabled = set(Adaptation) - set(config.adaptations_off)
        self.overflow_streams = overflow.OverflowStreams()
        self._timeout_s, self._metrics = config.timing.health_timeout_s, metrics
        self._traits: WeakKeyDictionary[Worker, Traits] = WeakKeyDictionary()
        self._failures: set[type] = set()
        for adaptation in Adaptation:
            metrics.adaptations.labels(adaptation)

    def traits_of(self, worker: Worker) -> Traits:
        traits = self._traits.get(worker)
        if traits is None or traits.epoch != worker.epoch:
            traits = self._traits[worker] = Traits(worker, self._timeout_s)
        return traits

    def answer_too_large(self, client: Client, user_id: str, error: ApiError) -> bytes | None:
        """The events that make Codex compact a conversation which has outgrown the body's limit.

        Images that the model is not shown cost no tokens, so nothing else would stop their growth.
        """
        headers = client.request.headers
        is_on = Adaptation.OVERFLOW in self.enabled
        if not (is_on and error.status == 413 and codex_request_kind(headers)):
            return None
        self.count(Adaptation.OVERFLOW)
        error = ApiError(400, error.message, code=CONTEXT_OVERFLOW)
        window = overflow.ANY_WINDOW
        return self.overflow_streams.events(error, client.request_id, user_id, headers, window)

    def count(self, adaptation: Adaptation) -> None:
        self._metrics.adaptations.labels(adaptation).inc()

    def note_failure(self, error: Exception) -> None:
        self._metrics.adaptation_failures.inc()
        if type(error) not in self._failures:
            self._failures.add(type(error))
            log_failure("Adapting a request, which was then sent unchanged,", error)


class Adapting:
    """One request's adaptation. Each worker that is tried starts from the client's own bytes."""

    def __init__(self, adapter: Adapter, call: Call, headers: Mapping[str, str]) -> None:
        self._adapter, self._call, self._headers = adapter, call, headers
        self._is_on = bool(adapter.enabled) and call.endpoint.name in _ENDPOINTS
        self._suspects = _Suspects.NONE
        self._refusals: list[str] = []
        self._window = 0
        self.applied: set[Adaptation] = set()

    async def prepare(self, worker: Worker) -> None:
        """Set what `worker` is sent first."""
        self._suspects, self._refusals = _Suspects.NONE, []
        needs_a_look = self._is_on and _may_need_adapting(self._call)
        self._call.body.adapt(await self._adapted(worker) if needs_a_look else None)

    async def retry(self, worker: Worker, refusal: ApiError) -> bool:
        """Adapt the request further. Returns False if that is no answer to `refusal`."""
        if not self._is_on or refusal.status not in _SUSPECTS:
            return False
        if overflow.is_overflow(refusal):
            card = next(iter(worker.models.values()), {})
            self._window = window if isinstance(window := card.get("max_model_len"), int) else 0
            return False
        traits, body = self._adapter.traits_of(worker), self._call.body
        traits.learn_from(refusal.message)
        self._refusals.append(refusal.message[:_MAX_REFUSAL_CHARS])
        for suspect in (_Suspects.NONE, *_SUSPECTS[refusal.status]):
            if not self._is_on or len(self._refusals) > _MAX_RETRIES:
                break
            self._suspects |= suspect
            if (adapted := await self._adapted(worker)) and adapted != body.adapted:
                body.adapt(adapted)
                return True
        return False

    def restate(self, error: ApiError) -> ApiError:
        """The error that the client is told."""
        if Adaptation.OVERFLOW not in self._adapter.enabled or not overflow.is_overflow(error):
            return error
        self._count(Adaptation.OVERFLOW)
        return overflow.restate(error)

    def as_stream(self, error: ApiError) -> bytes | None:
        """The events that must stand in for an HTTP error, if there are any."""
        call = self._call
        is_stream = call.wants_stream and call.endpoint.protocol is Protocol.RESPONSES
        if not is_stream or Adaptation.OVERFLOW not in self.applied:
            return None
        window = self._window if overflow.has_history(call.body.data) else 0
        streams = self._adapter.overflow_streams
        return streams.events(error, call.request_id, call.caller.id, self._headers, window)

    async def _adapted(self, worker: Worker) -> bytes | None:
        """None if nothing is changed."""
        try:
            return await self._apply(self._adapter.traits_of(worker))
        except Exception as error:
            self._is_on = False
            self._adapter.note_failure(error)
            return None

    async def _apply(self, traits: Traits) -> bytes | None:
        call, enabled = self._call, self._adapter.enabled
        conversation = Conversation.read(call.endpoint.protocol, call.body.data)
        if Adaptation.MEDIA in enabled and media.has_images(conversation):
            await traits.check_images()
        is_last_resort = _Suspects.ALL_MEDIA in self._suspects
        keeps_links, refusals = _Suspects.LINKED_MEDIA not in self._suspects, self._refusals
        limits = dict.fromkeys(media.MODALITIES, 0) if is_last_resort else traits.media_limits
        steps: list[tuple[Adaptation, Callable[[Conversation], bool]]] = [
            (Adaptation.MEDIA, lambda c: media.replace(c, limits, keeps_links=keeps_links)),
            (Adaptation.ITEMS, items.show_dropped),
            (Adaptation.TOOLS, tools.show_custom),
        ]
        if refusals:
            steps += (
                (Adaptation.SETTINGS, lambda c: settings.give_way(c, refusals)),
                (Adaptation.INSTRUCTIONS, lambda c: instructions.add_user(c, refusals)),
            )
        if _Suspects.UNKNOWN_TYPES in self._suspects:
            steps += (
                (Adaptation.ITEMS, items.show_refused),
                (Adaptation.TOOLS, tools.replace_refused),
            )
        if Adaptation.INSTRUCTIONS in enabled and (
            roles := instructions.roles_at_risk(conversation)
        ):
            kept = await traits.kept_roles(conversation.protocol, roles)
            steps.append((Adaptation.INSTRUCTIONS, lambda c: instructions.keep_in_place(c, kept)))
        applied = [name for name, step in steps if name in enabled and step(conversation)]
        for name in applied:
            self._count(name)
        return conversation.encode() if applied else None

    def _count(self, adaptation: Adaptation) -> None:
        if adaptation not in self.applied:
            self.applied.add(adaptation)
            self._adapter.count(adaptation)


def _may_need_adapting(call: Call) -> bool:
    """False if the request has only plain content, and instructions only as templates expect."""
    body, protocol = call.body.data, call.endpoint.protocol
    # The Responses API has its first instruction in a field of its own.
    num_system = int(protocol is Protocol.RESPONSES)
    searched = 0
    for match in _NOTABLE.finditer(body):
        num_system += match[1] == b"system"
        if not match[1] or num_system > 1 or call.pinned:
            return True
        if _FIRST_TURN.search(body, searched, match.start()):
            return True
        searched = match.end()
    return False
