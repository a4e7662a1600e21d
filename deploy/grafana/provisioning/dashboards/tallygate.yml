apiVersion: 1
providers:
  - name: tallygate
    type: file
    options:
      path: /etc/grafana/dashboards
