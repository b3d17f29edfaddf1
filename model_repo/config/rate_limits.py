"""What each instance of a config asks of the rate limiter."""

from typing import Any

from tercet.scheduler.spec import RateLimit, Resource


def read_rate_limits(config: Any) -> tuple[RateLimit, ...]:
    """One for each instance, in the order that they are started, unless no group has any."""
    if not any(group.HasField("rate_limiter") for group in config.instance_group):
        return ()
    return tuple(
        _rate_limit(group.rate_limiter, device)
        for group in config.instance_group
        for device in (list(group.gpus) or [0]) * group.count
    )


def _rate_limit(given: Any, device: int) -> RateLimit:
    resources = {
        Resource(resource.name, None if getattr(resource, "global") else device): resource.count
        for resource in given.resources
        if resource.count
    }
    return RateLimit(resources, max(1, given.priority))
