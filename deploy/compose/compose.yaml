# Two replicas behind nginx, with Redis for limits, PostgreSQL for the shared ledger, Prometheus and Grafana.
# ./init.sh UPSTREAM_URL writes the .env file that this needs.
name: tallygate

x-replica: &replica
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  stop_grace_period: 630s  # longer than timeouts.drain
  env_file: .env  # config/config.yaml may name any variable in it
  extra_hosts: ["host.docker.internal:host-gateway"]
  networks:
    default:
      aliases: [tallygate]
  depends_on:
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    nofile: 65536  # two for each stream
  logging: &logging
    driver: local  # rotates

services:
  # The config is mounted as a folder, because a mounted file does not follow an editor's rename.
  tallygate-1:
    <<: *replica
    ports: ["127.0.0.1:9464:9464"]  # management; what is changed through one replica holds on both
    volumes: ["./config:/etc/tallygate:ro", "ledger-1:/var/lib/tallygate"]
  tallygate-2:
    <<: *replica
    volumes: ["./config:/etc/tallygate:ro", "ledger-2:/var/lib/tallygate"]

  balancer:
    image: nginx:1.28-alpine
    restart: unless-stopped
    stop_grace_period: 630s
    ports: ["${LISTEN:-127.0.0.1:8080}:8080"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    depends_on: [tallygate-1, tallygate-2]
    ulimits:
      nofile: 65536
    logging: *logging

  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?run ./init.sh first}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes: ["redis:/data"]
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 5s
    logging: *logging

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: tallygate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./init.sh first}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username tallygate
      interval: 5s
      start_period: 60s
    logging: *logging

  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus, --storage.tsdb.retention.time=45d]
    logging: *logging

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./init.sh first}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    logging: *logging

volumes:
  ledger-1:
  ledger-2:
  redis:
  postgres:
  prometheus:
  grafana:
