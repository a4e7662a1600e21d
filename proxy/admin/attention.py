"""What an operator should look at now. It answers though the ledger or the directory's database does not."""

import asyncio
import heapq
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

import msgspec

from proxy.admin import models, webhooks
from proxy.admin.session import Session
from proxy.billing.balances import balance_view
from proxy.directory import Directory
from proxy.directory.entries import StoredGrant
from proxy.ledger import LedgerError, Selection, Snapshot, Totals
from proxy.ledger.calendar import to_ms
from proxy.refusal import Refusal
from proxy.services import Services
from proxy.usage import picos

NEAR = 0.8  # of a quota
MOST_OF_A_KIND = 20

Kind = Literal[
    "ledger_failing",
    "ledger_unreadable",
    "directory_away",
    "redis_away",
    "config_rejected",
    "upstream_down",
    "webhook_failing",
    "model_unpriced",
    "credit_low",
    "quota_near",
]


class Concern(msgspec.Struct):
    kind: Kind
    subject: str | None = None  # the name of the upstream, webhook, model or tenant
    detail: str | None = None  # a cause, a balance, or a limit's name
    used: float | None = None  # the share of that limit


class Concerns(msgspec.Struct, kw_only=True):
    data: list[Concern]


async def list_concerns(session: Session, services: Services) -> Concerns:
    """List what needs attention, the gravest first, and at most 20 of a kind."""
    session.require_admin()
    faults: dict[Kind, bool] = {
        "ledger_failing": services.ledger.failing,
        "directory_away": session.store.is_away,
        "redis_away": services.limiter.redis_up is False,
        "config_rejected": services.metrics.config_rejected,
    }
    found = [Concern(kind) for kind, is_so in faults.items() if is_so]
    down = (each for each in services.pool.upstreams if not each.healthy and each.name not in services.pool.draining)
    found += [Concern("upstream_down", each.name, each.health.cause) for each in down][:MOST_OF_A_KIND]
    if session.config.webhooks and not session.store.is_away:
        receivers = (await webhooks.list_webhooks(session)).data
        found += [Concern("webhook_failing", each.name, each.last_error) for each in receivers if each.last_error]
    served = (await models.list_models(session, models.ModelQuery(limit=1000), services.pool)).data
    found += [Concern("model_unpriced", each.name) for each in served if each.price is None][:MOST_OF_A_KIND]
    directory, asker = session.directory, session.caller.tenant
    try:
        low, near = await asyncio.gather(
            services.ledger.report(asker, lambda snapshot: _low_balances(snapshot, directory)),
            services.ledger.report(asker, lambda snapshot: _near_quotas(snapshot, directory)),
        )
    except LedgerError as error:
        return Concerns(data=[Concern("ledger_unreadable", detail=str(error)), *found])
    return Concerns(data=[*found, *low, *near])


def _low_balances(snapshot: Snapshot, directory: Directory) -> list[Concern]:
    spent, low = snapshot.credit_spent(), []
    for tenant in {grant.tenant for grant in directory.entries.all(StoredGrant)}:
        if _is_served(directory, tenant):
            try:
                view = balance_view(directory, tenant, spent.get(tenant, {}))
            except Refusal:  # its plan is gone, and its requests say so
                continue
            if view.low:
                low.append(Concern("credit_low", tenant, view.balance))
    return heapq.nsmallest(MOST_OF_A_KIND, low, key=lambda each: (float(each.detail or 0), each.subject))


def _near_quotas(snapshot: Snapshot, directory: Directory) -> list[Concern]:
    """For each tenant, the quota of which it has used the most."""
    now = datetime.fromtimestamp(directory.clock(), directory.config.zone)
    today = datetime(now.year, now.month, now.day, tzinfo=now.tzinfo)
    day, month = (snapshot.totals(Selection(to_ms(start)), ["tenant"]) for start in (today, today.replace(day=1)))
    near = []
    for group, in_month in month.items():
        used, limit = max(_shares(directory, group[0], day.get(group, Totals()), in_month), default=(0, ""))
        if used >= NEAR and _is_served(directory, group[0]):
            near.append(Concern("quota_near", group[0], limit, used))
    return heapq.nlargest(MOST_OF_A_KIND, near, key=lambda each: each.used or 0)


def _shares(directory: Directory, tenant: str, day: Totals, month: Totals) -> Iterator[tuple[float, str]]:
    if limits := directory.limits(tenant, "tenant"):
        for period, totals in (("day", day), ("month", month)):
            if tokens := getattr(limits, f"tokens_per_{period}"):
                yield (totals.prompt_tokens + totals.completion_tokens) / tokens, f"tokens_per_{period}"
            if cost := getattr(limits, f"cost_per_{period}"):
                yield totals.cost_picos / picos(cost), f"cost_per_{period}"


def _is_served(directory: Directory, tenant: str) -> bool:
    return directory.may_call(tenant) and not directory.is_suspended(tenant)
