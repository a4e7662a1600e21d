"""The config file: its schema, and reading it as people write it. The only importer of pydantic and YAML."""

from proxy.config.crosschecks import warnings
from proxy.config.loading import for_upstream, load, load_for_reports, parse
from proxy.config.locations import Address, address
from proxy.config.problems import ConfigError
from proxy.config.schema import Config, Key, Ledger, Limits, Log, Model, Plan, Redis, Tenant, Tls, Upstream
from proxy.config.values import LONGEST_NAME, is_name

__all__ = [
    "LONGEST_NAME",
    "Address",
    "Config",
    "ConfigError",
    "Key",
    "Ledger",
    "Limits",
    "Log",
    "Model",
    "Plan",
    "Redis",
    "Tenant",
    "Tls",
    "Upstream",
    "address",
    "for_upstream",
    "is_name",
    "load",
    "load_for_reports",
    "parse",
    "warnings",
]
