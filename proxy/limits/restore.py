"""Telling the store what the ledger knows. It is safe at any moment and any number of times: see `tally`."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Protocol

from proxy.limits.backend import Backend
from proxy.limits.model import Claim, Decision, Subtotal, Verdict, key_scope, model_scope
from proxy.limits.periods import Period
from proxy.limits.refusals import unavailable
from proxy.limits.tenant_state import Reservation, TenantState
from proxy.usage import Spending

log = logging.getLogger(__name__)

_LEDGER_TIMEOUT = 10
_ATTEMPTS = 4  # Redis may leave, return or be emptied between a restore and the claim that follows it


class SpendingSource(Protocol):
    async def spending(self, tenant: str, since_ms: int) -> list[Spending]: ...


class Restorer:
    def __init__(self, ledger: SpendingSource, backend: Backend) -> None:
        self._ledger = ledger
        self._backend = backend

    async def claim(self, reservation: Reservation, claim: Claim) -> Decision:
        """The backend's answer, from a store that knows what is spent. Raises Refusal (503) if there is none."""
        state, terms = reservation.state, reservation.terms
        if terms.quotas and (state.restoring or not state.restored):
            await self._restore_once(state, (terms.day, terms.month))
        for _ in range(_ATTEMPTS):
            decision = await self._backend.claim(reservation, claim)
            if decision.verdict is not Verdict.UNRESTORED:
                return decision
            if not await self._restore_once(state, (terms.day, terms.month)):
                break
        raise unavailable("the ledger cannot be read")

    async def restore(self, tenant: str, periods: Iterable[Period]) -> bool:
        try:
            async with asyncio.timeout(_LEDGER_TIMEOUT):
                found = [(period, await self._ledger.spending(tenant, period.start_ms)) for period in periods]
        except Exception:
            log.exception("Could not read from the ledger what tenant %r has spent", tenant)
            return False
        for period, spendings in found:
            self._backend.restore(tenant, period, [_subtotal(spending) for spending in spendings])
        return True

    async def _restore_once(self, state: TenantState, periods: Iterable[Period]) -> bool:
        """Requests that come together share one reading of the ledger."""
        if state.restoring is None:
            state.restored = True  # before reading, so that a record written meanwhile can unset it
            state.restoring = asyncio.create_task(self._restore_state(state, periods))
        return await asyncio.shield(state.restoring)

    async def _restore_state(self, state: TenantState, periods: Iterable[Period]) -> bool:
        try:
            succeeded = await self.restore(state.tenant, periods)
            state.restored = state.restored and succeeded
            return succeeded
        finally:
            state.restoring = None


def _subtotal(spending: Spending) -> Subtotal:
    """Records made while their tenant had no quota name no tally: their ledger file stands for one."""
    return Subtotal(
        spending.tally or spending.origin,
        key_scope(spending.key_id),
        model_scope(spending.model),
        spending.prompt_tokens + spending.completion_tokens,
        spending.cost_picos,
    )
