"""The config file: its schema, and reading it as people write it. The only importer of pydantic and YAML."""

from proxy.config.crosschecks import warnings
from proxy.config.loading import for_upstream, load, load_for_reports, parse, sharing_tenants
from proxy.config.locations import Address, address
from proxy.config.problems import ConfigError
from proxy.config.schema import (
    AdminKey,
    Config,
    EventType,
    Key,
    KeyTerms,
    Ledger,
    Limits,
    Log,
    Model,
    Plan,
    Price,
    PriceChange,
    Redis,
    RequestTerms,
    Section,
    Tenant,
    TenantTerms,
    Tls,
    Upstream,
    Webhook,
)
from proxy.config.sections import SectionError, as_written, json_schema, read_section
from proxy.config.values import LONGEST_NAME, is_name

__all__ = [
    "LONGEST_NAME",
    "Address",
    "AdminKey",
    "Config",
    "ConfigError",
    "EventType",
    "Key",
    "KeyTerms",
    "Ledger",
    "Limits",
    "Log",
    "Model",
    "Plan",
    "Price",
    "PriceChange",
    "Redis",
    "RequestTerms",
    "Section",
    "SectionError",
    "Tenant",
    "TenantTerms",
    "Tls",
    "Upstream",
    "Webhook",
    "address",
    "as_written",
    "for_upstream",
    "is_name",
    "json_schema",
    "load",
    "load_for_reports",
    "parse",
    "read_section",
    "sharing_tenants",
    "warnings",
]
