# Turns the verifier's Deployment into a LeaderWorkerSet, so that both kinds of pod keep its settings.
- {op: replace, path: /apiVersion, value: leaderworkerset.x-k8s.io/v1}
- {op: replace, path: /kind, value: LeaderWorkerSet}
# The controller creates a Service with this name over all ranks, so it must not be paceline-verifier.
- {op: replace, path: /metadata/name, value: paceline-group}
- {op: remove, path: /spec/selector}
- {op: remove, path: /spec/strategy}
- {op: remove, path: /spec/progressDeadlineSeconds}
- {op: remove, path: /spec/template/spec/topologySpreadConstraints}
- {op: add, path: /spec/leaderWorkerTemplate, value: {size: 2, restartPolicy: RecreateGroupOnPodRestart}}
- {op: copy, from: /spec/template, path: /spec/leaderWorkerTemplate/leaderTemplate}

# Only rank 0 listens, so a worker has no ports or probes, and is not a verifier to Services and policies.
- {op: replace, path: /spec/template/metadata/labels/app.kubernetes.io~1component, value: rank}
- {op: remove, path: /spec/template/spec/containers/0/ports}
- {op: remove, path: /spec/template/spec/containers/0/startupProbe}
- {op: remove, path: /spec/template/spec/containers/0/readinessProbe}
- {op: remove, path: /spec/template/spec/containers/0/livenessProbe}
# Delays a worker's SIGTERM, so that it keeps computing while its leader drains.
- {op: replace, path: /spec/template/spec/containers/0/lifecycle/preStop/sleep/seconds, value: 75}
- {op: move, from: /spec/template, path: /spec/leaderWorkerTemplate/workerTemplate}
