"""Adapts a request to the model, where it would otherwise fail or lose its cached prefix.

An agent resends its whole conversation on every round, so one item that the model cannot take
would end the session. What replaces an item depends only on that item, on its neighbours and on
the worker's model. Every round and every gateway therefore arrive at the same prompt.

`adapter.py` decides when to adapt, and `traits.py` finds out what a worker takes. The other files
hold one adaptation each, and docs/adaptations.md describes them for users.
"""
