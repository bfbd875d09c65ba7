"""What the gateway tells operators: metrics, logs and recorded traces."""
