apiVersion: 1
providers:
  - name: paceline
    type: file
    options:
      path: /etc/grafana/dashboards
