"""What is left of each limit, as last learned. A reading is shown only while it can still be true.

It goes when the quota's day or month ends, soon after a rate was last used, and when a reload changes the tenant.
"""

import asyncio
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo

from proxy.config import Config
from proxy.metrics import catalog
from proxy.metrics.instruments import Gauge
from proxy.metrics.labels import OTHER
from proxy.metrics.table import Labels, Table
from proxy.usage import PICOS

RATE_LIFETIME = 120.0
_SWEEP_SLICE = 100  # series a turn of the loop


class HeadroomGauges:
    def __init__(self, table: Table, config: Config, clock: Callable[[], float]) -> None:
        self._size = Gauge(table, catalog.LIMIT_SIZE)
        self._remaining = Gauge(table, catalog.LIMIT_REMAINING)
        self._config = config
        self._clock = clock
        self._day_ends = self._month_ends = 0.0

    def set(self, tenant: str, scope: str, name: str, limit: float, remaining: float) -> None:
        # Folded tenants have no one headroom, and a removed tenant's last streams must not bring its series back.
        if tenant == OTHER or not _may_exist(self._config, tenant):
            return
        now, labels = self._clock(), (tenant, scope, name)
        expires_at = self._expiry(name, now)
        units = PICOS if name.startswith("cost") else 1
        self._size.set(labels, limit / units, now, expires_at)
        self._remaining.set(labels, max(remaining, 0) / units, now, expires_at)

    def reconfigure(self, config: Config) -> None:
        old, self._config = self._config, config
        self._day_ends = 0.0  # the time zone may have changed
        self._sweep(list(self._size.places), old, config, self._clock())

    def _sweep(self, series: list[Labels], old: Config, new: Config, reloaded_at: float) -> None:
        for labels in series[-_SWEEP_SLICE:]:
            if not _may_exist(new, labels[0]) or _terms(old, labels[0]) != _terms(new, labels[0]):
                self._size.withdraw(labels, reloaded_at)
                self._remaining.withdraw(labels, reloaded_at)
        del series[-_SWEEP_SLICE:]
        if series:
            asyncio.get_running_loop().call_soon(self._sweep, series, old, new, reloaded_at)

    def _expiry(self, name: str, now: float) -> float:
        if now >= self._day_ends:
            self._day_ends, self._month_ends = _period_ends(now, self._config.zone)
        if name.endswith("_day"):
            return self._day_ends
        return self._month_ends if name.endswith("_month") else now + RATE_LIFETIME


def _may_exist(config: Config, tenant: str) -> bool:
    return config.tenants is None or config.tenant_header is not None or tenant in config.tenants


def _terms(config: Config, name: str) -> object:
    """Everything that a tenant's limits follow from."""
    tenant = (config.tenants or {}).get(name)
    plan = (tenant and tenant.plan) or config.default_plan
    return tenant, config.plans.get(plan or ""), config.time_zone


def _period_ends(now: float, zone: tzinfo) -> tuple[float, float]:
    local = datetime.fromtimestamp(now, zone)
    midnight = local.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    next_month = (midnight.replace(day=1) + timedelta(days=32)).replace(day=1)
    return (midnight + timedelta(days=1)).timestamp(), next_month.timestamp()
