"""Prometheus metrics.

A *family* is a metric's name and label names (catalog.py). A *series* is a family with label values, and is a row in
a memory-mapped *table* (table.py). Each process records into its own table; a scrape merges tables and renders them.
"""

from proxy.metrics.billing import BillingMetrics
from proxy.metrics.labels import OTHER
from proxy.metrics.recorder import Metrics
from proxy.metrics.scrape import CONTENT_TYPE, SharedMetrics
from proxy.metrics.vitals import State, UpstreamState

__all__ = ["CONTENT_TYPE", "OTHER", "BillingMetrics", "Metrics", "SharedMetrics", "State", "UpstreamState"]
