# Both replicas read this file, and reload it when it changes. The variables come from ../.env.
listen: 0.0.0.0:8080
admin_listen: 0.0.0.0:9464
data_dir: /var/lib/tallygate
redis:
  url: redis://redis:6379/0
  password: ${REDIS_PASSWORD}
ledger:
  postgres: postgresql://tallygate:${POSTGRES_PASSWORD}@postgres:5432/tallygate
timeouts:
  drain: 600  # keep it below stop_grace_period in compose.yaml

upstreams:
  - name: gpu-a
    url: ${UPSTREAM_URL}

models:
  "*":
    price: {input: 0.20, cached_input: 0.02, output: 0.60}  # per million tokens

# The owner key, for the management API. Until it is set, a hash that no key has stands in for it.
admin_keys:
  - {key: "${OWNER_KEY:-sha256:0000000000000000000000000000000000000000000000000000000000000000}", role: owner}

tenants:
  first:
    keys: ["${FIRST_KEY}"]
    limits:
      requests_per_minute: 600
      tokens_per_day: 5_000_000
