"""Every management route. Dispatch, roles and /openapi.json derive from this table; route.py says how.

A GET needs any admin key, and every other method an owner's.
"""

from proxy.admin import audit, credit, keys, limits, plans, tenants, upstreams, webhooks
from proxy.admin.organization import api_keys, audit_logs, projects, spending, usage
from proxy.admin.route import Route

_OURS = "/v1/tallygate"
_TENANT = f"{_OURS}/tenants/{{name}}"
_OPENAI = "/v1/organization"
_PROJECT = f"{_OPENAI}/projects/{{project_id}}"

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
    Route("PATCH", f"{_TENANT}/keys/{{id}}", keys.patch_key),
    Route("DELETE", f"{_TENANT}/keys/{{id}}", keys.revoke_key),
    Route("POST", f"{_TENANT}/keys/{{id}}/rotate", keys.rotate_key),
    Route("GET", f"{_OURS}/balances", credit.list_balances),
    Route("GET", f"{_TENANT}/balance", credit.get_balance),
    Route("GET", f"{_TENANT}/credits", credit.list_credits),
    Route("POST", f"{_TENANT}/credits", credit.add_credit),
    Route("GET", f"{_OURS}/webhooks", webhooks.list_webhooks),
    Route("GET", f"{_OURS}/webhooks/{{name}}/events", webhooks.list_deliveries),
    Route("POST", f"{_OURS}/webhooks/{{name}}/events/{{id}}/resend", webhooks.resend),
    Route("GET", f"{_TENANT}/limits", limits.limits_left),
    Route("GET", f"{_TENANT}/raises", limits.list_raises),
    Route("POST", f"{_TENANT}/raises", limits.create_raise),
    Route("DELETE", f"{_TENANT}/raises/{{id}}", limits.delete_raise),
    Route("GET", f"{_OURS}/plans", plans.list_plans),
    Route("GET", f"{_OURS}/plans/{{name}}", plans.get_plan),
    Route("PUT", f"{_OURS}/plans/{{name}}", plans.put_plan),
    Route("PATCH", f"{_OURS}/plans/{{name}}", plans.patch_plan),
    Route("DELETE", f"{_OURS}/plans/{{name}}", plans.delete_plan),
    Route("GET", f"{_OURS}/upstreams", upstreams.list_upstreams),
    Route("POST", f"{_OURS}/upstreams/{{name}}/drain", upstreams.drain_upstream),
    Route("POST", f"{_OURS}/upstreams/{{name}}/resume", upstreams.resume_upstream),
    Route("GET", f"{_OURS}/audit", audit.list_audit),
    Route("GET", f"{_OPENAI}/projects", projects.list_projects),
    Route("POST", f"{_OPENAI}/projects", projects.create_project),
    Route("GET", _PROJECT, projects.retrieve_project),
    Route("POST", _PROJECT, projects.update_project),
    Route("POST", f"{_PROJECT}/archive", projects.archive_project),
    Route("GET", f"{_PROJECT}/model_permissions", projects.retrieve_model_permissions),
    Route("POST", f"{_PROJECT}/model_permissions", projects.update_model_permissions),
    Route("DELETE", f"{_PROJECT}/model_permissions", projects.delete_model_permissions),
    Route("GET", f"{_PROJECT}/spend_limit", spending.retrieve_spend_limit),
    Route("POST", f"{_PROJECT}/spend_limit", spending.update_spend_limit),
    Route("DELETE", f"{_PROJECT}/spend_limit", spending.delete_spend_limit),
    Route("GET", f"{_PROJECT}/service_accounts", api_keys.list_service_accounts),
    Route("POST", f"{_PROJECT}/service_accounts", api_keys.create_service_account),
    Route("GET", f"{_PROJECT}/service_accounts/{{id}}", api_keys.retrieve_service_account),
    Route("POST", f"{_PROJECT}/service_accounts/{{id}}", api_keys.update_service_account),
    Route("DELETE", f"{_PROJECT}/service_accounts/{{id}}", api_keys.delete_service_account),
    Route("POST", f"{_PROJECT}/service_accounts/{{id}}/api_keys", api_keys.create_api_key),
    Route("GET", f"{_PROJECT}/api_keys", api_keys.list_api_keys),
    Route("GET", f"{_PROJECT}/api_keys/{{id}}", api_keys.retrieve_api_key),
    Route("POST", f"{_PROJECT}/api_keys/{{id}}", api_keys.update_api_key),
    Route("DELETE", f"{_PROJECT}/api_keys/{{id}}", api_keys.delete_api_key),
    Route("GET", f"{_OPENAI}/audit_logs", audit_logs.list_audit_logs),
    Route("GET", f"{_OPENAI}/usage/completions", usage.completions_usage),
    Route("GET", f"{_OPENAI}/usage/embeddings", usage.embeddings_usage),
    Route("GET", f"{_OPENAI}/usage/audio_transcriptions", usage.transcriptions_usage),
    Route("GET", f"{_OPENAI}/costs", usage.costs),
]
