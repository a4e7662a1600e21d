"""The config file: its schema, and reading it as people write it. The only importer of pydantic and YAML."""

from proxy.config.schema import Config, Ledger, Limits, Model, Redis, Upstream

__all__ = ["Config", "Ledger", "Limits", "Model", "Redis", "Upstream"]
