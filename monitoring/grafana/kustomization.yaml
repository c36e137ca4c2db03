# The dashboard, as a ConfigMap that the sidecar of Grafana's Helm chart picks up by its label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

configMapGenerator:
  - name: paceline-dashboard
    files: [dashboards/paceline.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
