global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: txcoord
    authorization:
      credentials_file: /run/secrets/monitor_token
    static_configs:
      - targets: ["txcoord:7421"]
