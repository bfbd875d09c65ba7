"""What a task and a month cost, on the GPUs and at an API. The user gives every price."""

from dataclasses import dataclass

from coda.bench.workload import check_range
from coda.errors import UserError
from coda.sim.planning.traffic import Traffic

MONTH_HOURS = 730
WORKING_HOURS = 168
"""In a month: 21 days of 8 hours."""
MAX_PRICE = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Prices:
    """In any one currency. The API's are for a million tokens."""

    gpu_hour: float | None = None
    api_input: float | None = None
    api_cached: float | None = None
    """For input that an earlier round held. Without it, that costs as much as any input."""
    api_output: float | None = None

    def __post_init__(self) -> None:
        check_range("--gpu-price", self.gpu_hour, MAX_PRICE, zero=True)
        api = {"input": self.api_input, "cached": self.api_cached, "output": self.api_output}
        for name, price in api.items():
            check_range(f"--api-{name}-price", price, MAX_PRICE, zero=True)
        if any(p is not None for p in api.values()) and None in (self.api_input, self.api_output):
            raise UserError("The API's cost needs both --api-input-price and --api-output-price.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Cost:
    """A figure is None if its prices were not given."""

    tasks_per_month: float
    gpus_per_month: float | None
    """The GPUs are paid for around the clock."""
    gpus_per_task: float | None
    api_per_month: float | None
    api_per_task: float | None


def cost(prices: Prices, traffic: Traffic, num_gpus: int, tasks_per_month: float) -> Cost | None:
    if prices == Prices():
        return None
    monthly = None if prices.gpu_hour is None else prices.gpu_hour * num_gpus * MONTH_HOURS
    api = None
    if prices.api_input is not None and prices.api_output is not None:
        cached_price = prices.api_input if prices.api_cached is None else prices.api_cached
        total = traffic.new.sum() * prices.api_input + traffic.output.sum() * prices.api_output
        total += (traffic.prompt - traffic.new).sum() * cached_price
        api = float(total) / 1e6 / traffic.num_tasks
    return Cost(
        tasks_per_month=tasks_per_month,
        gpus_per_month=monthly,
        gpus_per_task=monthly / tasks_per_month
        if monthly is not None and tasks_per_month
        else None,
        api_per_month=None if api is None else api * tasks_per_month,
        api_per_task=api,
    )
