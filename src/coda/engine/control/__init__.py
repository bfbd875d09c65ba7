"""What a worker offers the gateway and its operator: routes, keys, telemetry and switching."""
