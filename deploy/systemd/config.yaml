# /etc/tallygate/config.yaml. It is reloaded when it changes. Variables come from /etc/tallygate/secrets.env.
listen: 0.0.0.0:8080
admin_listen: 127.0.0.1:9464
data_dir: /var/lib/tallygate
timeouts:
  drain: 600  # keep it below TimeoutStopSec in tallygate.service

upstreams:
  - name: gpu-a
    url: http://127.0.0.1:8000

tenants: {}  # refuses everyone; `tallygate keys new NAME` prints a key, and the lines to put here
