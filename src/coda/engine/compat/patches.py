"""Replaces attributes of vLLM's classes, modules and objects, and can put them back."""

from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._originals: list[tuple[object, str, object]] = []

    def set(self, owner: object, **replacements: object) -> None:
        for name, replacement in replacements.items():
            self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, replacement)

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


def patch(owner: Any, **replacements: object) -> None:
    """For the life of the process."""
    Patches().set(owner, **replacements)
