"""Every config key, with its type and default. Durations are in seconds and sizes in bytes."""

from datetime import datetime
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from proxy.usage import Tariff

MIB = 1 << 20


class Address(NamedTuple):
    host: str
    port: int


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Limits(Section):
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    input_tokens_per_minute: int | None = None
    output_tokens_per_minute: int | None = None
    concurrent_requests: int | None = None
    tokens_per_day: int | None = None
    tokens_per_month: int | None = None
    cost_per_day: Decimal | None = None
    cost_per_month: Decimal | None = None


class Plan(Section):
    limits: Limits | None = None
    model_limits: dict[str, Limits] = {}
    models: list[str] | None = None
    observe_only: bool | None = None


class Key(Section):
    key: str = Field(repr=False)
    expires: datetime | None = None
    limits: Limits | None = None


class Tenant(Plan):
    keys: list[Key] = []
    plan: str | None = None


class TenantHeader(Section):
    name: str
    trusted: list[str]


class Price(Section):
    """Per million tokens, and per second of audio."""

    input: Decimal = Decimal(0)
    cached_input: Decimal | None = None
    output: Decimal = Decimal(0)
    audio_second: Decimal | None = None


class Model(Section):
    tokenizer: str | None = None
    price: Price = Price()
    context_window: int | None = None
    image_tokens: int | None = None
    image_patch_pixels: int = 28
    audio_tokens_per_second: int = 25

    @cached_property
    def tariff(self) -> Tariff:
        price = self.price
        cached = price.input if price.cached_input is None else price.cached_input
        audio = None if price.audio_second is None else int(price.audio_second * 10**9)
        return Tariff(int(price.input * 10**6), int(cached * 10**6), int(price.output * 10**6), audio)


class Upstream(Section):
    name: str
    url: str  # with no /v1 and no trailing slash, once loaded
    api_key: str | None = Field(None, repr=False)
    models: list[str] | None = None
    inject_usage: bool = True
    continuous_usage: bool | None = None  # None: ask the servers that are known to support it
    ca_file: Path | None = None
    capacity: int | None = None


class Routing(Section):
    health_interval: float = 5
    queue_timeout: float = 30
    queue_size: int = 1000
    prefix_affinity: bool = True


class Timeouts(Section):
    connect: float = 5
    first_byte: float = 600  # until the upstream's headers; a non-stream generates its whole answer in this time
    idle: float = 600  # between two reads from the upstream
    client: float = 60  # for a client's headers, and between two reads from or writes to it
    drain: float = 600


class Redis(Section):
    url: str = Field(repr=False)  # redis:// or rediss://; a bare URL in the file means this key alone
    password: str | None = Field(None, repr=False)
    ca_file: Path | None = None
    cluster: bool = False
    sentinels: list[Address] = []  # with these, the URL's host is the name of the monitored master
    sentinel_password: str | None = Field(None, repr=False)
    prefix: str = "tallygate"
    on_outage: Literal["share", "refuse"] = "share"
    lease: float = 15


class Ledger(Section):
    postgres: str | None = Field(None, repr=False)
    retention_days: int | None = None
    max_backlog: int = 100_000
    audit_sample: float = 0.01


class Tls(Section):
    cert_file: Path
    key_file: Path


class Log(Section):
    format: Literal["auto", "json", "text"] = "auto"
    level: Literal["debug", "info", "warning", "error"] = "info"


class Config(Section):
    listen: Address = Address("127.0.0.1", 8080)
    admin_listen: Address = Address("127.0.0.1", 9464)
    tls: Tls | None = None
    workers: int = 1
    data_dir: Path = Path("data")
    redis: Redis | None = None
    ledger: Ledger = Ledger()
    upstreams: list[Upstream]
    routing: Routing = Routing()
    timeouts: Timeouts = Timeouts()
    models: dict[str, Model] = {}
    plans: dict[str, Plan] = {}
    default_plan: str | None = None
    tenants: dict[str, Tenant] | None = None
    tenant_header: TenantHeader | None = None
    admin_keys: list[Key] = []
    observe_only: bool = False
    time_zone: str = "UTC"
    currency: str = "usd"
    cors_origins: list[str] = []
    passthrough: list[str] = []  # "GET /health": routes that are relayed unmetered
    usage_on_finish_chunk: bool = False
    max_request_bytes: int = 64 * MIB
    max_response_bytes: int = 256 * MIB
    log: Log = Log()

    def model(self, name: str) -> Model:
        """A model's settings. The entry named * serves the models that have none."""
        return self.models.get(name) or self.models.get("*") or _PLAIN_MODEL


_PLAIN_MODEL = Model()
