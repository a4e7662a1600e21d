"""Wait for a condition rather than for a length of time.

A check passes by returning something true, which is handed back. Returning something false, or raising AssertionError,
means "not yet". Any other exception is a failure at once.
"""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

TIMEOUT = 30.0


def eventually(check: Callable[[], Any], timeout: float = TIMEOUT, interval: float = 0.02) -> Any:
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := check():
                return result
        except AssertionError as failure:
            result = failure
        _fail_after(deadline, check, result)
        time.sleep(interval)


async def eventually_async(check: Callable[[], Any], timeout: float = TIMEOUT, interval: float = 0.02) -> Any:
    """Lets the caller's loop run meanwhile. The check may be sync or async."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = check()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
        except AssertionError as failure:
            result = failure
        _fail_after(deadline, check, result)
        await asyncio.sleep(interval)


def _fail_after(deadline: float, check: Callable[[], Any], last: Any) -> None:
    if time.monotonic() > deadline:
        code = getattr(check, "__code__", None)
        name = f"the check at {code.co_filename}:{code.co_firstlineno}" if code else repr(check)
        raise AssertionError(f"{name} never passed; its last result was {last!r}")
