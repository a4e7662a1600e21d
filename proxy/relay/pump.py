"""Handing an upstream's bytes to a function as they arrive."""

from proxy.upstreams.failure import Failure, Fault
from proxy.upstreams.response import Response, Step


class BrokeOff(Exception):
    """The upstream's body did not reach its end. The message completes 'The upstream ...'."""

    def __init__(self, message: str, silent: bool = False) -> None:
        super().__init__(message)
        self.silent = silent


class Pump:
    def __init__(self, response: Response, idle_seconds: float) -> None:
        self._response = response
        self._idle_seconds = idle_seconds

    async def run(self, step: Step, deadline: float | None = None) -> bool:
        """Returns when `step` asks to stop or at the deadline, or with True at the body's end."""
        try:
            return await self._response.pump(step, self._idle_seconds, deadline)
        except Failure as failure:
            raise BrokeOff(failure.cause, failure.fault is Fault.SILENT) from None
