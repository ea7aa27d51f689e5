# The coordinator with Prometheus and Grafana, on one machine. docs/operate/deploy.md has the commands.
name: txcoord

services:
  txcoord:
    build: ..
    restart: unless-stopped
    environment:
      # Off loopback every caller needs a token. Plaintext stays on this machine: see `ports`.
      TXCOORD_LISTEN: 0.0.0.0:7420
      TXCOORD_HTTP_LISTEN: 0.0.0.0:7421
      TXCOORD_ALLOW_PLAINTEXT: "true"
    ports:
      - 127.0.0.1:7420:7420
      - 127.0.0.1:7421:7421
    volumes:
      - log:/var/lib/txcoord
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    # It has no login, so it publishes no port. Look at it through Grafana.
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    secrets: [monitor_token]
    depends_on: [txcoord]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Put GRAFANA_PASSWORD in deploy/.env}
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning/:/etc/grafana/provisioning/:ro
      - ./grafana/dashboards/:/etc/grafana/dashboards/:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

secrets:
  monitor_token:
    environment: MONITOR_TOKEN

volumes:
  log:
  prometheus:
  grafana:
