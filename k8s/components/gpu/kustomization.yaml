# One NVIDIA GPU for each verifier and each proposer.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

images:
  - {name: paceline-model-cpu, newName: paceline-model-cuda}

# The device is not `auto`: a pod that cannot see its GPU must fail instead of falling back to its CPU.
configMapGenerator:
  - {name: paceline-verifier, behavior: merge, literals: [PACELINE_DEVICE=cuda]}
  - {name: paceline-proposer, behavior: merge, literals: [PACELINE_DEVICE=cuda]}

patches:
  - path: pod.yaml
    target: {kind: Deployment, name: paceline-(verifier|proposer)}
  - target: {kind: Deployment, name: paceline-proposer}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests/memory, value: 8Gi}
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/memory, value: 8Gi}
  # Starting points, not measurements: half of --max-num-seqs.
  - target: {kind: HorizontalPodAutoscaler, name: paceline-(verifier|proposer)}
    patch: |
      - {op: replace, path: /spec/metrics/0/pods/target/averageValue, value: "32"}
