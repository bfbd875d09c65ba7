"""A request's class of service. Its key gives the class, and the request can only lower it."""

import re
from collections.abc import Mapping

from coda import wire
from coda.gateway.request.fields import Fields
from coda.gateway.request.protocols import ApiError

_SLOW_TIERS = re.compile(rb'"(?:flex|batch)"')
# In vLLM's API a larger number is served later, and the default is 0.
_POSITIVE_NUMBER = re.compile(rb'"?[1-9]')


def class_of(allowed: str, headers: Mapping[str, str], fields: Fields) -> str:
    """`allowed` is the class of the request's key."""
    asked = headers.get(wire.CLASS_HEADER, "").strip().lower() or allowed
    if asked not in wire.CLASSES:
        raise ApiError(400, f"{wire.CLASS_HEADER} must be {' or '.join(wire.CLASSES)}.")
    is_lowered = (
        asked == wire.BACKGROUND
        or _SLOW_TIERS.fullmatch(fields.service_tier)
        or _POSITIVE_NUMBER.match(fields.priority)
    )
    return wire.BACKGROUND if is_lowered else allowed
