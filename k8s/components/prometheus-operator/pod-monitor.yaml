apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: paceline
  labels:
    release: kube-prometheus-stack # that chart's Prometheus selects by the name of its Helm release
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: paceline}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        # The same job names as under docker-compose.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: paceline-$1
