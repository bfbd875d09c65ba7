"""What the soak demands of an answer, and of the gateway's memory."""

import json
from collections.abc import Callable, Sequence
from statistics import median

MAX_GROWTH_MB = 4.0
RETRYABLE = (429, 502, 503)


def judge(
    status: int, body: bytes, nonce: int, num_tokens: int, was_hit: Callable[[int], bool]
) -> str:
    """`answered`, `refused`, `broken` by a fault of the worker at a port, or what is wrong."""
    if status != 200:
        return "refused" if status in RETRYABLE and b'"error"' in body else f"got HTTP {status}"
    if body.startswith(b"{"):
        documents, num_ends = [json.loads(body)], 1
    else:
        events = [line[6:] for line in body.splitlines() if line.startswith(b"data: ")]
        documents = [json.loads(event) for event in events if event != b"[DONE]"]
        num_ends = len(events) - len(documents)
    parts = [c.get("delta") or c["message"] for d in documents for c in d.get("choices", ())]
    tokens = [word.split("/") for part in parts for word in part.get("content", "").split()]
    if any(token[0] != str(nonce) for token in tokens):
        return "got another request's answer"
    if num_ends > 1 or len(tokens) > num_tokens or len({token[2] for token in tokens}) > 1:
        return "answered twice"
    if [int(token[3]) for token in tokens] != list(range(len(tokens))):
        return "got tokens out of order"
    if not num_ends:
        return "ended without a word"
    if not any("error" in document for document in documents):
        return "answered" if len(tokens) == num_tokens else "lost tokens"
    if not tokens:
        return "refused"
    return "broken" if was_hit(int(tokens[0][1])) else "broken on a sound worker"


def memory_mb(samples: Sequence[float]) -> tuple[float, float]:
    """Early and late in the run: the medians of its second sixth and of its last."""
    sixth = max(len(samples) // 6, 1)
    return median(samples[sixth : 2 * sixth]), median(samples[-sixth:])
