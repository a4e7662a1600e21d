"""Waiting for work that something else may call off."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def finishes_before(work: Coroutine[Any, Any, object], event: asyncio.Event) -> bool:
    """Runs the work, and cancels it if the event comes first. The work's own error is raised."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(event.wait())
    try:
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        waiting.cancel()
        await asyncio.wait([working, waiting])
    if working.cancelled():
        return False
    working.result()
    return True
