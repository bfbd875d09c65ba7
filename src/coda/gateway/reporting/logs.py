"""The log as JSON, with a line for each round."""

import json
import logging
from datetime import UTC, datetime

from coda.gateway.workers.events import Observer, Round

_rounds = logging.getLogger("coda.gateway.rounds")


class JsonFormatter(logging.Formatter):
    """One line of printable ASCII, whatever a value holds."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_as_json(level: int) -> None:
    """Log to standard error. Rounds are logged whatever the level."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(True)
    _rounds.setLevel(logging.INFO)


class RoundLog(Observer):
    def round_ended(self, round_: Round) -> None:
        def ms_until(moment: float | None) -> float | None:
            return None if moment is None else round((moment - round_.started_at) * 1000, 1)

        decision = round_.decision
        fields = {
            "request_id": round_.request_id,
            "trace_id": round_.trace_id,
            "user": round_.user,
            "client": round_.client,
            "session": round_.session,
            "side_call": round_.is_side_call,
            "model": round_.model,
            "endpoint": round_.endpoint,
            "status": round_.status,
            "worker": decision and decision.worker.link.url,
            "reason": decision and decision.reason,
            "attempts": round_.num_attempts,
            "prompt_tokens": round_.prompt_tokens,
            "cached_tokens": round_.cached_tokens,
            "loss_cause": round_.loss_cause or None,
            "lost_tokens": round_.lost_tokens,
            "output_tokens": round_.output_tokens,
            "prompt_tokens_estimated": round_.is_prompt_estimated,
            "output_tokens_estimated": round_.is_output_estimated,
            "tools": list(round_.tools),
            "first_token_ms": ms_until(round_.first_token_at),
            "duration_ms": ms_until(round_.ended_at),
        }
        _rounds.info("round", extra={"fields": fields})
