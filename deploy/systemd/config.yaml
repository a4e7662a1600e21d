# /etc/tallygate/config.yaml. It is reloaded when it changes. Variables come from /etc/tallygate/secrets.env.
listen: 0.0.0.0:8080
admin_listen: 127.0.0.1:9464
data_dir: /var/lib/tallygate
timeouts:
  drain: 600  # keep it below TimeoutStopSec in tallygate.service

upstreams:
  - name: gpu-a
    url: http://127.0.0.1:8000

# The owner key, for the management API. Until it is set, a hash that no key has stands in for it.
admin_keys:
  - {key: "${OWNER_KEY:-sha256:0000000000000000000000000000000000000000000000000000000000000000}", role: owner}

tenants: {}  # refuses everyone but those that `tallygate tenants add` or the API makes
