"""Balances and webhooks. Every worker reads them from the same databases, so the latest reading is the one shown."""

from collections.abc import Callable

from proxy.metrics import catalog
from proxy.metrics.instruments import CounterMetric, GaugeMetric
from proxy.metrics.labels import OTHER, Names
from proxy.metrics.table import Table

_BACKLOG_LIFETIME = 30.0


class BillingMetrics:
    def __init__(self, table: Table, tenants: Names, clock: Callable[[], float]) -> None:
        self._tenants = tenants
        self._clock = clock
        self._balance = GaugeMetric(table, catalog.CREDIT_BALANCE)
        self._low = GaugeMetric(table, catalog.CREDIT_LOW)
        self._attempts = CounterMetric(table, catalog.WEBHOOK_ATTEMPTS)
        self._pending = GaugeMetric(table, catalog.WEBHOOK_PENDING)
        self._oldest = GaugeMetric(table, catalog.WEBHOOK_OLDEST)

    def balance(self, tenant: str, balance: float, low: bool, lifetime: float) -> None:
        now = self._clock()
        if self._tenants.label(tenant) != OTHER:  # folded tenants have no one balance
            self._balance.set((tenant,), balance, now, now + lifetime)
            self._low.set((tenant,), low, now, now + lifetime)

    def webhook_attempt(self, webhook: str, outcome: str) -> None:
        self._attempts.add((webhook, outcome))

    def webhook_backlog(self, webhook: str, pending: int, oldest_seconds: float) -> None:
        now = self._clock()
        self._pending.set((webhook,), pending, now, now + _BACKLOG_LIFETIME)
        self._oldest.set((webhook,), oldest_seconds, now, now + _BACKLOG_LIFETIME)
