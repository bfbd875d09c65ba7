"""Agents, the gateway's routing and real schedulers, on a virtual clock."""
