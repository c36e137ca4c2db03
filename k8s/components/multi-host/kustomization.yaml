# Each verifier is a group of pods under a LeaderWorkerSet: a pipeline stage for each pod, and a tensor
# shard for each of its GPUs. List it after gpu, mtls and shared-cache, which patch the Deployment that it
# converts.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - network-policy.yaml

configurations:
  - references.yaml

# The second patch of the Deployment changes its kind, so the order matters.
patches:
  - path: ranks.yaml
  - path: group.yaml
    target: {kind: Deployment, name: paceline-verifier}
    options: {allowKindChange: true, allowNameChange: true}
  - target: {kind: HorizontalPodAutoscaler, name: paceline-verifier}
    patch: |
      - op: replace
        path: /spec/scaleTargetRef
        value: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: paceline-group}
      - {op: replace, path: /spec/minReplicas, value: 1}
  # Evicting any pod restarts its whole group.
  - target: {kind: PodDisruptionBudget, name: paceline-verifier}
    patch: |
      - {op: replace, path: /spec/selector/matchLabels, value: {leaderworkerset.sigs.k8s.io/name: paceline-group}}
      - {op: replace, path: /spec/maxUnavailable, value: 1}
