"""Every management route. Dispatch, roles and /openapi.json derive from this table; route.py says how.

A GET needs any admin key, and every other method an owner's.
"""

from proxy.admin import credit, keys, tenants, webhooks
from proxy.admin.route import Route

_OURS = "/v1/tallygate"
_TENANT = f"{_OURS}/tenants/{{name}}"

ROUTES = [
    Route("GET", f"{_OURS}/tenants", tenants.list_tenants),
    Route("GET", _TENANT, tenants.get_tenant),
    Route("PUT", _TENANT, tenants.put_tenant),
    Route("PATCH", _TENANT, tenants.patch_tenant),
    Route("DELETE", _TENANT, tenants.delete_tenant),
    Route("POST", f"{_TENANT}/suspend", tenants.suspend_tenant),
    Route("POST", f"{_TENANT}/resume", tenants.resume_tenant),
    Route("GET", f"{_TENANT}/keys", keys.list_keys),
    Route("POST", f"{_TENANT}/keys", keys.create_key),
    Route("GET", f"{_TENANT}/keys/{{id}}", keys.get_key),
    Route("DELETE", f"{_TENANT}/keys/{{id}}", keys.revoke_key),
    Route("POST", f"{_TENANT}/keys/{{id}}/rotate", keys.rotate_key),
    Route("GET", f"{_TENANT}/balance", credit.get_balance),
    Route("GET", f"{_TENANT}/credits", credit.list_credits),
    Route("POST", f"{_TENANT}/credits", credit.add_credit),
    Route("GET", f"{_OURS}/webhooks", webhooks.list_webhooks),
    Route("GET", f"{_OURS}/webhooks/{{name}}/events", webhooks.list_deliveries),
    Route("POST", f"{_OURS}/webhooks/{{name}}/events/{{id}}/resend", webhooks.resend),
]
