apiVersion: 1
providers:
  - name: nlaudit
    type: file
    options:
      path: /etc/grafana/dashboards
