"""Changes on several workers and replicas, and while PostgreSQL is away."""

from tests.support import eventually
from tests.support.management import ADMIN_KEYS, Manager


def test_a_change_reaches_every_worker(start_proxy, upstream, redis_server, postgres_url):
    shared = {"redis": redis_server.url, "ledger": {"postgres": postgres_url}, "admin_keys": ADMIN_KEYS, "tenants": {}}
    proxy = start_proxy({"upstreams": [upstream.entry()], "workers": 2, **shared})
    manage = Manager(proxy)
    key = manage.new_tenant("acme", limits={"cost_per_day": 1.5})
    eventually(lambda: {proxy.get("/v1/models", key).status for _ in range(20)} == {200})
    [listed] = manage("GET", "tenants/acme/keys")["data"]
    manage("DELETE", f"tenants/acme/keys/{listed['id']}")
    eventually(lambda: {proxy.get("/v1/models", key).status for _ in range(20)} == {401})
    assert manage("GET", "tenants")["data"][0]["limits"] == {"cost_per_day": "1.5"}
    assert manage("GET", "/openapi.json")["paths"]
    assert proxy.metrics().samples
    assert proxy.stop() == 0
