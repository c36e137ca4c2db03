# Stand-ins for the definitions of the LeaderWorkerSet controller and the Prometheus Operator, with only the
# fields that the manifests use. The pod templates are checked as Pods, and the rules by promtool.
- group: leaderworkerset.x-k8s.io
  kind: LeaderWorkerSet
  spec:
    leaderWorkerTemplate:
      type: object
      required: [workerTemplate]
      properties:
        size: {type: integer}
        restartPolicy: {type: string, enum: [RecreateGroupOnPodRestart, None]}
        leaderTemplate: &any {type: object, x-kubernetes-preserve-unknown-fields: true}
        workerTemplate: *any
- group: monitoring.coreos.com
  kind: PodMonitor
  spec:
    selector:
      type: object
      properties:
        matchLabels: {type: object, additionalProperties: {type: string}}
    podMetricsEndpoints:
      type: array
      items:
        type: object
        properties:
          port: {type: string}
          interval: {type: string}
          relabelings:
            type: array
            items:
              type: object
              properties:
                action: {type: string}
                sourceLabels: {type: array, items: {type: string}}
                targetLabel: {type: string}
                replacement: {type: string}
- group: monitoring.coreos.com
  kind: PrometheusRule
  spec:
    groups: {type: array, items: *any}
