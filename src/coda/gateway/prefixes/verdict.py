"""Compares a round with its session's last one, and names why tokens were computed again.

The outlines show what the client changed. Where it changed nothing, a Coda worker knows from its
block hashes whether the tokens differed all the same, which only the template can cause. For any
other worker that is inferred from the point at which the cache hit ended.
"""

from dataclasses import dataclass
from typing import NamedTuple

from coda.gateway.prefixes.causes import Cause
from coda.gateway.prefixes.outline import FIRST_MESSAGE, TOOLS_PART, Kind, Outline

ASSUMED_BLOCK_SIZE = 128
_TURN_OPENING_TOKENS = 16
"""A prompt ends by opening the model's turn, which the next prompt may tokenize otherwise."""
_COMPACTED_SHARE = 0.8
"""A compaction leaves fewer messages, with less than this share of the bytes."""


@dataclass(slots=True)
class Prompt:
    """What is known of one round's prompt. Some of it arrives after the round has ended."""

    outline: Outline
    place: tuple[str, int]
    """The worker's address, and its epoch, which changes when its cache is lost."""
    host: str = ""
    """Equal for workers that read each other's KV. Empty for a worker that reads nobody's."""
    num_tokens: int = 0
    is_exact: bool = False
    """Whether `num_tokens` is the worker's count."""
    cached_tokens: int | None = None
    shared_tokens: int | None = None
    """The tokens that it has in common with the last round's, if the worker could compare them."""
    block_size: int = ASSUMED_BLOCK_SIZE
    has_new_session: bool = False
    """Its client names no session, and it was matched with the last round by its later messages."""
    is_compaction: bool = False
    """The client says that it asks for a summary."""
    earlier_tokens: tuple[int, int] = (0, 0)
    """The length of the prompt before it, and of the latest one that brought a user's message."""


class Loss(NamedTuple):
    cause: Cause
    num_tokens: int
    message: int | None = None
    """The first message that differs, counted from 1."""


def judge(last: Prompt, now: Prompt) -> Loss | None:
    """None if the round reused the last prompt, less what a cache of whole blocks never holds."""
    index = _first_difference(last.outline, now.outline)
    changed = _what_changed(last, now, index)
    gone = _where_gone(last, now)
    reusable = _reusable_tokens(last, now)
    unchanged = _unchanged_tokens(last, now, index, reusable)
    cached = now.cached_tokens
    if cached is None:  # The worker does not say, so only a certain loss is counted.
        cached = 0 if gone is Cause.MOVED else unchanged
    lost, rounding = reusable - cached, now.block_size + _TURN_OPENING_TOKENS
    if lost <= rounding:
        return None
    if now.shared_tokens is not None and now.shared_tokens >= reusable - rounding:
        # The tokens were the same, whatever the outlines say. Some drafters give up a block more.
        return Loss(Cause.EVICTED, lost) if lost > rounding + now.block_size else None
    if changed and not (gone and unchanged - cached > lost / 2):
        is_in_messages = index is not None and index >= FIRST_MESSAGE
        return Loss(changed, lost, index - FIRST_MESSAGE + 1 if index and is_in_messages else None)
    if gone:
        return Loss(gone, lost)
    if last.outline.options != now.outline.options:
        return Loss(Cause.OPTIONS, lost)
    has_shrunk = last.is_exact and now.is_exact and now.num_tokens < last.num_tokens
    if len(now.outline) == FIRST_MESSAGE:  # A plain completion has no parts and no template.
        if has_shrunk or now.shared_tokens is not None:
            return Loss(Cause.COMPACTION if has_shrunk else Cause.MESSAGE, lost)
    elif now.shared_tokens is not None or _looks_rendered_anew(last, now, has_shrunk, rounding):
        return Loss(Cause.TEMPLATE, lost)
    return Loss(Cause.EVICTED, lost) if lost > rounding + now.block_size else None


def _first_difference(last: Outline, now: Outline) -> int | None:
    """The index of a part. None if one outline begins with the whole of the other."""
    length = min(len(last), len(now))
    if last.hashes[:length] == now.hashes[:length]:
        return None
    return next(i for i in range(length) if last.hashes[i] != now.hashes[i])


def _what_changed(last: Prompt, now: Prompt, index: int | None) -> Cause | None:
    before, after = last.outline, now.outline
    if before.salt != after.salt:
        return Cause.OPTIONS
    if index is None:
        return None
    if now.is_compaction or last.is_compaction or _is_compacted(before, after):
        return Cause.COMPACTION
    if now.has_new_session:
        return Cause.OPENING
    if index == TOOLS_PART:
        return Cause.TOOLS
    is_leading = set(before.kinds[FIRST_MESSAGE:index]) <= {Kind.INSTRUCTION}
    is_instruction = Kind.INSTRUCTION in (before.kinds[index], after.kinds[index])
    return Cause.SYSTEM if is_leading and is_instruction else Cause.MESSAGE


def _is_compacted(before: Outline, after: Outline) -> bool:
    """A rewind also shortens the history, but it keeps the start and has nothing of the end."""
    old, new = (sum(outline.sizes[FIRST_MESSAGE:]) for outline in (before, after))
    if len(after) >= len(before) or new >= _COMPACTED_SHARE * old:
        return False
    parts = range(FIRST_MESSAGE, len(after))
    index = next((i for i in parts if before.hashes[i] != after.hashes[i]), None)
    if index is None:
        return False
    return Kind.MODEL not in after.kinds[:index] or Kind.MODEL in after.kinds[index:]


def _where_gone(last: Prompt, now: Prompt) -> Cause | None:
    """Why the last round's KV was out of this worker's reach, if it was."""
    if last.place[0] == now.place[0]:
        return None if last.place == now.place else Cause.RESTARTED
    return None if last.host and last.host == now.host else Cause.MOVED


def _reusable_tokens(last: Prompt, now: Prompt) -> int:
    """The last prompt's length. An estimate of it must not be compared with an exact count."""
    num_tokens = last.num_tokens
    if now.is_exact and not last.is_exact:
        estimate = now.num_tokens * sum(last.outline.sizes) // max(sum(now.outline.sizes), 1)
        is_extended = _first_difference(last.outline, now.outline) is None
        num_tokens = min(estimate, now.cached_tokens or estimate) if is_extended else estimate
    return min(num_tokens, now.num_tokens)


def _unchanged_tokens(last: Prompt, now: Prompt, index: int | None, reusable: int) -> int:
    """The tokens before the first difference, estimated from their share of the bytes."""
    if last.outline.salt != now.outline.salt:
        return 0
    if index is None:
        return reusable
    sizes = last.outline.sizes
    return min(last.num_tokens * sum(sizes[:index]) // max(sum(sizes), 1), reusable)


def _looks_rendered_anew(last: Prompt, now: Prompt, has_shrunk: bool, rounding: int) -> bool:
    """An eviction may end a hit anywhere. A template that drops earlier reasoning ends it where an
    earlier prompt ended, and one that allows a single system message moves a later one to the top.
    """
    added = now.outline.kinds[len(last.outline) :]
    if (has_shrunk and added) or Kind.INSTRUCTION in added:
        return True
    ends = last.earlier_tokens if Kind.USER in added else last.earlier_tokens[:1]
    cached = now.cached_tokens or 0
    return any(cached and 0 <= end - cached <= rounding for end in ends)
