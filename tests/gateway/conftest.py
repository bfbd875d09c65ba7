import uvloop


def pytest_asyncio_loop_factories(config, item):
    """The loop that the gateway runs on in production."""
    return {"uvloop": uvloop.new_event_loop}
