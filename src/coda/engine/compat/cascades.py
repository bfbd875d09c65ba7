"""Spares vLLM's tiering manager a walk over every request in every step: 2 ms at 4,000 requests.

The walk retries copies to disk that had to wait for their chunk to reach DRAM, and few steps have
any. Relies on `_cascade_existing_chunks_to_request_level_tiers` alone adding to a request's
`pending_cascade_keys`, and on `_flush_pending_cascades` doing nothing for a request without them.
"""

from typing import Any

from coda.engine.compat.patches import patch


def flush_only_when_pending(manager: Any) -> None:
    cascade = manager._cascade_existing_chunks_to_request_level_tiers
    flush, is_pending = manager._flush_pending_cascades, False

    def cascade_and_note(keys: Any, context: Any, tiers: Any) -> None:
        nonlocal is_pending
        cascade(keys, context, tiers)
        is_pending |= bool(manager._req_state[context.req_id].pending_cascade_keys)

    def flush_if_pending() -> None:
        nonlocal is_pending
        if is_pending:
            is_pending = False
            flush()

    patch(
        manager,
        _cascade_existing_chunks_to_request_level_tiers=cascade_and_note,
        _flush_pending_cascades=flush_if_pending,
    )
