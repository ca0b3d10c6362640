# The CPU stack. See docs/deploying.md for reading the generated API key and Grafana password.
name: nlaudit

x-settings: &settings
  NLAUDIT_PROFILE: ${NLAUDIT_PROFILE:-smollm2-135m}
  NLAUDIT_REDIS_URL_FILE: /run/secrets/nlaudit/redis_url
  NLAUDIT_DATABASE_URL_FILE: /run/secrets/nlaudit/database_url
  NLAUDIT_KEYS_FILE: /run/secrets/nlaudit/keys
  NLAUDIT_METRICS_TOKEN_FILE: /run/secrets/nlaudit/metrics_token
  NLAUDIT_PUBLIC_URL: ${NLAUDIT_PUBLIC_URL:-http://localhost:8000}
  NLAUDIT_WEBHOOK_ALLOW: ${NLAUDIT_WEBHOOK_ALLOW:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-nlaudit: &nlaudit
  build: .
  restart: unless-stopped
  stop_grace_period: 30s  # Must exceed NLAUDIT_DRAIN_S (20).
  cap_drop: [ALL]
  environment: *settings
  volumes:
    - nlaudit-secrets:/run/secrets/nlaudit:ro
    - models:/home/nlaudit/.cache
    - ${PROFILE_DIRECTORY:-./deploy/profiles}:/profiles:ro
  depends_on:
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy}

services:
  secrets:
    build: .
    network_mode: none
    entrypoint: [python, /make_secrets.py, /run/secrets]
    environment:
      NLAUDIT_KEYS_FILE: /run/secrets/nlaudit/keys  # For `nlaudit keys`: only this mount is writable.
    volumes:
      - ./deploy/make_secrets.py:/make_secrets.py:ro
      - nlaudit-secrets:/run/secrets/nlaudit
      - redis-secrets:/run/secrets/redis
      - postgres-secrets:/run/secrets/postgres
      - vllm-secrets:/run/secrets/vllm
      - prometheus-secrets:/run/secrets/prometheus
      - grafana-secrets:/run/secrets/grafana

  redis:
    image: redis:7.2
    restart: unless-stopped
    # Persist each audit before acknowledging its submission. See docs/redis.md for the memory.
    command: [redis-server, /run/secrets/redis/redis.conf, --appendonly, "yes", --appendfsync, always,
              --maxmemory, 2gb]
    volumes:
      - redis-secrets:/run/secrets/redis:ro
      - redis:/data
    healthcheck:
      test: REDISCLI_AUTH=$$(cat /run/secrets/redis/password) redis-cli ping | grep PONG
      interval: 5s
      start_period: 5m  # Allows for replaying a large append-only file.
    depends_on:
      secrets: {condition: service_completed_successfully}

  postgres:
    image: postgres:18
    restart: unless-stopped
    shm_size: 256m
    environment:
      POSTGRES_USER: nlaudit
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres/password
    volumes:
      - postgres-secrets:/run/secrets/postgres:ro
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP: while it initializes, the image runs a temporary server on the Unix socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=nlaudit]
      interval: 5s
      start_period: 5m
    depends_on:
      secrets: {condition: service_completed_successfully}

  gateway:
    <<: *nlaudit
    command: [serve, --role, gateway, --host, 0.0.0.0]
    ports: ["${BIND:-127.0.0.1}:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://localhost:8000/readyz')"]
      interval: 10s
      start_period: 30m  # The first start downloads the models.

  reader:
    <<: *nlaudit
    command: [serve, --role, reader]

  explainer:
    <<: *nlaudit
    command: [serve, --role, explainer]

  notifier:
    <<: *nlaudit
    command: [serve, --role, notifier]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus-secrets:/run/secrets/prometheus:ro
      - prometheus:/prometheus
    depends_on:
      secrets: {condition: service_completed_successfully}

  grafana:
    image: grafana/grafana:12.3.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana/admin_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/throughput.json
    ports: ["${BIND:-127.0.0.1}:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-secrets:/run/secrets/grafana:ro
      - grafana:/var/lib/grafana
    depends_on:
      secrets: {condition: service_completed_successfully}

volumes:
  models:
  redis:
  postgres:
  prometheus:
  grafana:
  nlaudit-secrets:
  redis-secrets:
  postgres-secrets:
  vllm-secrets:
  prometheus-secrets:
  grafana-secrets:
