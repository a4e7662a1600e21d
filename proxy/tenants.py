"""Who a request is from: by its key, or by a header that a trusted gateway sets.

Keys are compared by their SHA-256, so a lookup's timing says nothing about them. A caller is put together when its key
is first used, so neither a request nor a reload costs more with more tenants.
"""

import hashlib
import ipaddress
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from multidict import MultiMapping

from proxy.caller import Caller
from proxy.config import LONGEST_NAME, Config, Key, Limits, Plan, is_name
from proxy.refusal import Refusal

ANONYMOUS = "anonymous"
ADMIN = "(admin)"

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_REMEMBERED = 4096  # peers, and callers that the config does not list


class Tenants:
    def __init__(self, config: Config, clock: Callable[[], float] = time.time) -> None:
        self.forwards_credentials = config.tenants is None
        self._config = config
        self._clock = clock
        self._listed = config.tenants or {}
        self._keyring = config.keyring
        self._header = config.tenant_header.name if config.tenant_header else None
        trusted = config.tenant_header.trusted if config.tenant_header else []
        self._gateways = [ipaddress.ip_network(network, strict=False) for network in trusted]
        self._holders: dict[bytes, tuple[Caller, float]] = {}  # with its expiry; at most one for each configured key
        self._is_gateway = lru_cache(_REMEMBERED)(self._in_trusted_network)
        self._caller = lru_cache(_REMEMBERED)(self._assemble)

    def identify(self, headers: Mapping[str, str], peer: str | None) -> Caller:
        digests = [_digest(key) for name in _KEY_HEADERS if name in headers and (key := _bare(headers[name]))]
        if self._header and self._header in headers and self._is_gateway(peer):
            return self._named(_only_value(headers, self._header), fingerprint(digests[0]) if digests else "")
        for digest in digests:
            if digest in self._keyring:
                caller, expiry = self._holder(digest)
                if self._clock() >= expiry:
                    raise _unauthorized("expired_api_key", "This API key has expired. Ask for a new one.")
                return caller
        if self.forwards_credentials:
            key_id = fingerprint(digests[0]) if digests else ""
            return self._caller(key_id or ANONYMOUS, key_id, bool(key_id))
        if digests:
            raise _unauthorized("invalid_api_key", "Incorrect API key provided.")
        raise _unauthorized("invalid_api_key", "No API key provided. Send it as `Authorization: Bearer KEY`.")

    def callers(self) -> Iterator[Caller]:
        """One for each tenant's key, and one for each tenant that has none."""
        for name, tenant in self._listed.items():
            yield from (self._holder(key.digest)[0] for key in tenant.keys)
            if not tenant.keys:
                yield self._assemble(name, "", False)

    def _holder(self, digest: bytes) -> tuple[Caller, float]:
        if digest not in self._holders:
            tenant, key = self._keyring[digest]
            if tenant is None:
                caller = Caller(ADMIN, fingerprint(digest), key_limits=key.limits, models=frozenset(), admin=True)
            else:
                caller = replace(self._assemble(tenant, fingerprint(digest), False), key_limits=key.limits)
            self._holders[digest] = caller, self._expiry(key)
        return self._holders[digest]

    def _expiry(self, key: Key) -> float:
        if key.expires is None:
            return math.inf
        return key.expires.replace(tzinfo=key.expires.tzinfo or self._config.zone).timestamp()

    def _named(self, name: str, key_id: str) -> Caller:
        if name not in self._listed:
            # A comma is what a gateway leaves when it appends to a header that the client also sent.
            if not is_name(name) or "," in name:
                rule = f"one name of 1 to {LONGEST_NAME} printable characters, with no comma"
                raise _unauthorized("invalid_tenant", f"The {self._header} header must hold {rule}.")
            if not self.forwards_credentials and self._config.default_plan is None:
                raise _unauthorized("invalid_tenant", f"The tenant in the {self._header} header is not known.")
        return self._caller(name, key_id, False)

    def _assemble(self, name: str, key_id: str, invented: bool) -> Caller:
        config, tenant = self._config, self._listed.get(name)
        plan_name = tenant.plan if tenant else config.default_plan
        own, plan = tenant or _NO_TERMS, config.plans[plan_name] if plan_name else _NO_TERMS
        models = plan.models if own.models is None else own.models
        observe_only = plan.observe_only if own.observe_only is None else own.observe_only
        model_limits = {
            model: _overridden(plan.model_limits.get(model), limits) for model, limits in own.model_limits.items()
        }
        return Caller(
            tenant=name,
            key_id=key_id,
            limits=_overridden(plan.limits, own.limits) if own.limits else plan.limits,
            model_limits=plan.model_limits | model_limits,
            models=None if models is None else frozenset(models),
            observe_only=config.observe_only if observe_only is None else observe_only,
            invented=invented,
        )

    def _in_trusted_network(self, peer: str | None) -> bool:
        try:
            address = ipaddress.ip_address(peer or "")
        except ValueError:
            return False
        unmapped = getattr(address, "ipv4_mapped", None) or address
        return any(unmapped in network for network in self._gateways)


_NO_TERMS = Plan.model_construct()


def fingerprint(digest: bytes) -> str:
    """A key's id: the first digits of the hash that stands for it in the config."""
    return digest[:8].hex()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode("utf-8", "surrogateescape")).digest()


def _bare(credential: str) -> str:
    scheme, _, key = credential.strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else credential.strip()


def _only_value(headers: Mapping[str, str], name: str) -> str:
    return ",".join(headers.getall(name)).strip() if isinstance(headers, MultiMapping) else headers[name].strip()


def _overridden(plan: Limits | None, own: Limits) -> Limits:
    if plan is None:
        return own
    return plan.model_copy(update={limit: getattr(own, limit) for limit in own.model_fields_set})


def _unauthorized(code: str, message: str) -> Refusal:
    return Refusal(401, code, message, final=True, headers={"WWW-Authenticate": "Bearer"})
