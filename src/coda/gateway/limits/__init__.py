"""What the gateway refuses or holds back: limits on users, on models, and on background work."""
