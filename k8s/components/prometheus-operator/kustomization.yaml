# Scraping, alerts and the dashboard, for a kube-prometheus-stack in the namespace `monitoring`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - pod-monitor.yaml
  - rules.yaml
  - ../../../monitoring/grafana
