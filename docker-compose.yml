# docker compose up --build --scale proposer=3
#
# MODEL and DRAFT choose the pair. Any other flag can be a PACELINE_* line in gateway.env, verifier.env or
# proposer.env. docs/deploy.md has the rest.
name: paceline

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates its files, which the default driver does not

x-service: &service
  <<: *confined
  init: true
  stop_grace_period: 45s # longer than --drain-timeout
  healthcheck: &health
    test: [CMD, paceline, health, "--address=127.0.0.1:8086"]
    interval: 15s
    timeout: 10s
    retries: 3
    start_period: 30m # the first start downloads the models
  # These override env_file even when unset, so keys and tokens are passed through docker/*.defaults instead.
  environment:
    PACELINE_LOG_FORMAT: ${PACELINE_LOG_FORMAT:-json}
    PACELINE_HEALTH_PORT: "8086" # stays plaintext if the other ports get TLS
    PACELINE_OTLP_TRACES_ENDPOINT:

services:
  gateway:
    <<: *service
    build: {context: ., target: gateway}
    command: [gateway, "--verifier=verifier:50052"]
    env_file: [docker/gateway.defaults, {path: gateway.env, required: false}]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    # Start order does not matter. This sets the stop order, so that each drains while its backends run.
    depends_on: [verifier]

  verifier:
    <<: *service
    build: {context: ., target: model-cpu}
    command: [verifier, "${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}", "--proposer=proposer:50053"]
    env_file: [docker/verifier.defaults, {path: verifier.env, required: false}]
    volumes: ["models:/models"]
    depends_on: [proposer]

  proposer:
    <<: *service
    build: {context: ., target: model-cpu}
    command: [proposer, "${DRAFT:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    env_file: [docker/proposer.defaults, {path: proposer.env, required: false}]
    volumes: ["models:/models"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes: ["./monitoring:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      <<: *health
      test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", "1"]
      start_period: 1m

  grafana:
    <<: *confined
    image: grafana/grafana:12.2.0
    read_only: false # it updates its bundled plugins in place
    # Anyone who reaches the port can view the dashboard. There is no account, and so no default password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/paceline.json
    volumes:
      - ./monitoring/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./monitoring/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./monitoring/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      start_period: 1m
    depends_on: [prometheus]

volumes:
  models:
  prometheus:
  grafana:
