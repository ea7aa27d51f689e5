apiVersion: 1

providers:
  - name: txcoord
    type: file
    options:
      path: /etc/grafana/dashboards
