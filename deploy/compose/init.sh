#!/bin/sh
# Writes .env beside compose.yaml: the upstream's address, new passwords, the owner key, and the first tenant's key.
set -eu
cd "$(dirname "$0")"

fail() { echo "$1" >&2; exit 1; }
secret() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

case "${1:-}" in
    *://localhost | *://localhost[:/]* | *://127.* | *://\[::1\]*)
        fail "In a container, that address is the container itself. For a server on this host, use host.docker.internal." ;;
    http://?* | https://?*) ;;
    *) fail "Usage: $0 UPSTREAM_URL, such as http://host.docker.internal:8000" ;;
esac
[ ! -e .env ] || fail ".env exists, and the databases use its passwords. Edit it instead."

umask 077
cat > .env <<END
UPSTREAM_URL='$1'
LISTEN=127.0.0.1:8080
OWNER_KEY=sk-$(secret)
FIRST_KEY=sk-$(secret)
REDIS_PASSWORD=$(secret)
POSTGRES_PASSWORD=$(secret)
GRAFANA_PASSWORD=$(secret)
END
echo "Wrote $PWD/.env, which holds the owner key, the first tenant's key and Grafana's password. Next: docker compose up -d"
