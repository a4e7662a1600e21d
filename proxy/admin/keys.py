"""Tenants' keys. Only a key's SHA-256 is stored, so the key itself is in one answer and never again.

A key with `manages_keys` may make, rotate and revoke its own tenant's. What it makes has no more than it has itself.
"""

import math
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from proxy.admin.session import Session, conflict, forbidden, not_found, now_ms
from proxy.admin.tenants import require_open
from proxy.admin.views import Page, Paging, Seconds, Source, page_in_order
from proxy.config import KeyTerms, Limits, Section, as_written, read_section
from proxy.config.parameters import Sha256
from proxy.config.values import Flag, SecondsOrZero
from proxy.directory import Change, Directory, fingerprint
from proxy.directory.credentials import digest_of, new_key
from proxy.directory.entries import Revocation, StoredKey
from proxy.refusal import bad_request

MOST_KEYS = 1000  # of one tenant, that still work
MOST_KEYS_EVER = 10_000  # that a tenant may reach by making its own


class KeyView(msgspec.Struct, kw_only=True):
    id: str
    tenant: str
    name: str | None
    status: Literal["active", "expired", "revoked"]
    source: Source
    limits: dict[str, Any] | None
    manages_keys: bool
    created_at: Seconds | None
    expires_at: Seconds | None
    revoked_at: Seconds | None  # in the future during a rotation's overlap
    last_used_at: Seconds | None  # to within a minute


class IssuedKey(KeyView, kw_only=True):
    key: str | None  # None if it was taken in by its hash, or if this repeats an earlier request


class NewKey(KeyTerms):
    never_blank = "expires|sha256"

    sha256: Sha256 | None = None  # of a key that exists already


class Rotation(Section):
    overlap: SecondsOrZero = 0  # for how long the old key goes on working


class KeyQuery(Paging):
    include_revoked: Flag = False


async def list_keys(session: Session, name: str, query: KeyQuery) -> Page[KeyView]:
    """List a tenant's keys, oldest first."""
    session.require_sight_of(name)
    directory = session.directory
    ids = [
        key_id
        for key_id in _ids_of(directory, name)
        if query.include_revoked or key_id == query.after or directory.clock() < directory.revoked_at(key_id)
    ]
    page = page_in_order(ids, query, str)
    uses = await session.store.last_uses(page.data)
    views = [_view(directory, name, key_id, uses.get(key_id)) for key_id in page.data]
    return Page(data=views, first_id=page.first_id, last_id=page.last_id, has_more=page.has_more)


async def get_key(session: Session, name: str, id: str) -> KeyView:
    """Read a key's terms and its last use."""
    session.require_sight_of(name)
    return _view(session.directory, name, id, (await session.store.last_uses([id])).get(id))


async def create_key(session: Session, name: str, body: NewKey) -> IssuedKey:
    """Make a key, or take in one that exists by its `sha256`."""
    _require_manager(session, name)
    if body.sha256:
        session.require_owner()
    secret = None if body.sha256 else new_key()

    def decide(directory: Directory) -> Change:
        if directory.expires_at(body) <= directory.clock():
            raise bad_request("expires: is in the past", "expires")
        digest = digest_of(secret) if secret else bytes.fromhex(body.sha256 or "")
        entry = _entry(session, directory, name, digest, body)
        return Change("key.created" if secret else "key.imported", name, entry.name, put=[entry])

    return _issued(session, name, secret, *await session.store.commit(session.author, decide))


async def rotate_key(session: Session, name: str, id: str, body: Rotation) -> IssuedKey:
    """Make a key on the same terms as this one, and revoke this one after `overlap`."""
    _require_manager(session, name)
    secret = new_key()

    def decide(directory: Directory) -> Change:
        terms = _terms(directory, name, id)
        if directory.entries.get(Revocation, id) or directory.expires_at(terms) <= directory.clock():
            raise conflict("key_ended", "This key has expired, or has been revoked or rotated. Make a new one.")
        entry, now = _entry(session, directory, name, digest_of(secret), terms), now_ms(directory)
        from_ms = now + int(body.overlap * 1000) if body.overlap else 0
        revocation = Revocation(name=id, tenant=name, created_ms=now, from_ms=from_ms)
        return Change("key.rotated", name, entry.name, put=[entry, revocation])

    return _issued(session, name, secret, *await session.store.commit(session.author, decide))


async def revoke_key(session: Session, name: str, id: str) -> KeyView:
    """Revoke a key for good, even one of the config file's."""
    _require_manager(session, name)

    def decide(directory: Directory) -> Change:
        _terms(directory, name, id)
        return revocation_of(directory, name, id)

    await session.store.commit(session.author, decide)
    return await get_key(session, name, id)


def revocation_of(directory: Directory, tenant: str, key_id: str) -> Change:
    revocation = Revocation(name=key_id, tenant=tenant, created_ms=now_ms(directory))
    is_due = directory.clock() < directory.revoked_at(key_id)
    return Change("key.revoked", tenant, key_id, put=[revocation] if is_due else [])


def _require_manager(session: Session, tenant: str) -> None:
    session.require_sight_of(tenant)
    if session.caller.admin:
        session.require_owner()
    elif not session.caller.manages_keys:
        raise forbidden("This key may not make or revoke keys. Ask the service's operator for one that may.")


def _entry(session: Session, directory: Directory, tenant: str, digest: bytes, terms: KeyTerms) -> StoredKey:
    require_open(directory, tenant)
    key_id, ids, now = fingerprint(digest), _ids_of(directory, tenant), directory.clock()
    is_known = directory.entries.get(StoredKey, key_id) or directory.entries.get(Revocation, key_id)
    if is_known or digest in directory.config.keyring:
        raise conflict("key_exists", "This key is known already. A key has one tenant, and a revoked one stays so.")
    if sum(now < directory.revoked_at(each) for each in ids) >= MOST_KEYS:
        raise conflict("too_many_keys", f"A tenant may have {MOST_KEYS:,} keys. Revoke one first.")
    if not session.caller.admin:
        if len(ids) >= MOST_KEYS_EVER:
            raise conflict("too_many_keys", "This tenant has made too many keys. Ask the service's operator.")
        terms = _within_own(directory, tenant, session.caller.key_id, terms)
    settings = {field: value for field, value in as_written(terms).items() if field in KeyTerms.model_fields}
    if terms.expires:  # with its offset, so that a change of time_zone does not move it
        settings["expires"] = terms.expires.replace(tzinfo=terms.expires.tzinfo or directory.config.zone).isoformat()
    return StoredKey(name=key_id, tenant=tenant, created_ms=now_ms(directory), sha256=digest.hex(), settings=settings)


def _within_own(directory: Directory, tenant: str, maker_id: str, terms: KeyTerms) -> KeyTerms:
    """The maker's limits and its end apply wherever they are the tighter."""
    maker = _terms(directory, tenant, maker_id)
    end = min(directory.expires_at(maker), directory.revoked_at(maker_id))
    if end <= directory.clock():
        raise forbidden("This key has expired, or has been revoked.")
    tighter: dict[str, object] = {}
    if end < directory.expires_at(terms):
        tighter["expires"] = maker.expires if end == directory.expires_at(maker) else datetime.fromtimestamp(end, UTC)
    if maker.limits:
        least: dict[str, object] = {}
        for limit in Limits.model_fields:
            amounts = [getattr(each, limit) for each in (maker.limits, terms.limits) if each]
            least[limit] = min((amount for amount in amounts if amount is not None), default=None)
        tighter["limits"] = read_section(Limits, least)
    return terms.model_copy(update=tighter)


def _issued(session: Session, tenant: str, secret: str | None, key_id: str, repeated: bool) -> IssuedKey:
    view = _view(session.directory, tenant, key_id, None)
    return IssuedKey(**msgspec.structs.asdict(view), key=None if repeated else secret)


def _listed(directory: Directory, tenant: str) -> dict[str, KeyTerms]:
    if tenant not in directory:
        raise not_found("tenant", tenant)
    listed = (directory.config.tenants or {}).get(tenant)
    return {fingerprint(key.digest): key for key in listed.keys} if listed else {}


def _ids_of(directory: Directory, tenant: str) -> list[str]:
    stored = (key.name for key in directory.entries.of_tenant(StoredKey, tenant))
    return list(dict.fromkeys([*_listed(directory, tenant), *stored]))


def _terms(directory: Directory, tenant: str, key_id: str) -> KeyTerms:
    if listed := _listed(directory, tenant).get(key_id):
        return listed
    if (stored := directory.entries.get(StoredKey, key_id)) and stored.tenant == tenant:
        return read_section(KeyTerms, stored.settings)
    raise not_found("key", key_id)


def _view(directory: Directory, tenant: str, key_id: str, last_use: float | None) -> KeyView:
    terms, now = _terms(directory, tenant, key_id), directory.clock()
    stored, revocation = directory.entries.get(StoredKey, key_id), directory.entries.get(Revocation, key_id)
    expires_at = directory.expires_at(terms)
    return KeyView(
        id=key_id,
        tenant=tenant,
        name=terms.name,
        status="revoked" if now >= directory.revoked_at(key_id) else "expired" if now >= expires_at else "active",
        source="api" if stored else "file",
        limits=as_written(terms.limits) if terms.limits else None,
        manages_keys=terms.manages_keys,
        created_at=stored.created_ms // 1000 if stored else None,
        expires_at=None if expires_at == math.inf else int(expires_at),
        revoked_at=(revocation.from_ms or revocation.created_ms) // 1000 if revocation else None,
        last_used_at=None if last_use is None else int(last_use),
    )
