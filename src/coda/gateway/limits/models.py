"""The flags that name models: a model's own limit, and where it overflows to."""

from collections.abc import Iterable

from coda.errors import UserError


def parse_model_limits(texts: Iterable[str]) -> dict[str, int]:
    pairs = _pairs(texts, "--model-max-requests", "MODEL=NUMBER")
    for model, number in pairs.items():
        if not (number.isascii() and number.isdigit() and len(number) < 10 and int(number)):
            raise UserError(f"--model-max-requests for {model!r} must be a whole number above 0.")
    return {model: int(number) for model, number in pairs.items()}


def parse_overflows(texts: Iterable[str]) -> dict[str, str]:
    overflows = _pairs(texts, "--overflow", "MODEL=OTHER")
    for model in overflows:
        chain = [model]
        while (following := overflows.get(chain[-1])) is not None:
            if following in chain:
                loop = " to ".join(map(repr, [*chain[chain.index(following) :], following]))
                raise UserError(f"--overflow leads in a circle, from {loop}. Remove one of them.")
            chain.append(following)
    return overflows


def _pairs(texts: Iterable[str], flag: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        model, _, value = (part.strip() for part in text.partition("="))
        if not (model and value):
            raise UserError(f"Cannot read {flag} {text!r}. Write it like {form}.")
        if pairs.setdefault(model, value) != value:
            raise UserError(f"{flag} is given twice for {model!r}. Remove one of them.")
    return pairs
