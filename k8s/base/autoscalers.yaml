# Each metric is load per pod, so it falls as pods are added. Utilisation would not: one request keeps a
# verifier busy, and drafting ahead fills a proposer's spare time. docs/sizing.md derives the targets, and
# monitoring/prometheus-adapter.yml defines the metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: paceline-verifier
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: paceline-verifier}
  minReplicas: 2 # so that a stream has somewhere to resume
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: {name: paceline_verifier_requests}
        target: {type: AverageValue, averageValue: "2"}
    - type: Pods
      pods:
        metric: {name: paceline_verifier_kv_usage}
        target: {type: AverageValue, averageValue: 700m}
  behavior:
    # A verifier takes minutes to start, and its prefix cache is lost with it.
    scaleUp:
      policies: [{type: Percent, value: 100, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Percent, value: 10, periodSeconds: 120}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: paceline-proposer
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: paceline-proposer}
  minReplicas: 1
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: {name: paceline_proposer_sessions}
        target: {type: AverageValue, averageValue: "4"}
    - type: Pods
      pods:
        metric: {name: paceline_proposer_kv_usage}
        target: {type: AverageValue, averageValue: 700m}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: paceline-gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: paceline-gateway}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: {name: paceline_gateway_requests}
        target: {type: AverageValue, averageValue: "50"}
