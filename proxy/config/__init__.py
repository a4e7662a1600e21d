"""The config file: its schema, and reading it as people write it. The only importer of pydantic and YAML."""

from proxy.config.crosschecks import warnings
from proxy.config.loading import for_upstream, from_content, load, load_for_reports, parse, read
from proxy.config.locations import Address, address
from proxy.config.problems import ConfigError
from proxy.config.schema import Config, Key, Ledger, Limits, Log, Model, Plan, Redis, Tenant, Tls, Upstream

__all__ = [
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
    "from_content",
    "load",
    "load_for_reports",
    "parse",
    "read",
    "warnings",
]
