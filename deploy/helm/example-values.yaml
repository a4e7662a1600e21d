# A production release. The Secret named below holds POSTGRES_URL, GPU_KEY and OWNER_KEY.
image:
  repository: your-team/tallygate
existingSecret: tallygate-secrets
monitoring: {podMonitor: true, alerts: true, dashboards: true}

config:
  ledger:
    postgres: ${POSTGRES_URL}
  upstreams:
    - {name: gpu-a, url: "http://vllm-a:8000", api_key: "${GPU_KEY}"}
    - {name: gpu-b, url: "http://vllm-b:8000", api_key: "${GPU_KEY}"}
  models:
    "*":
      price: {input: 0.20, cached_input: 0.02, output: 0.60}
  admin_keys:
    - {key: "${OWNER_KEY}", role: owner}
  tenants:
    acme:
      keys: ["sha256:0000000000000000000000000000000000000000000000000000000000000000"]  # from `tallygate keys new`
      limits: {tokens_per_minute: 100000, tokens_per_month: 100000000}
