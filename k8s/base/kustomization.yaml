apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: paceline

resources:
  - namespace.yaml
  - gateway.yaml
  - verifier.yaml
  - proposer.yaml
  - autoscalers.yaml
  - network-policies.yaml

patches:
  - path: every-pod.yaml
    target: {kind: Deployment}

# Any flag can be a PACELINE_* variable here. A change gives the ConfigMap a new name, which rolls its pods.
configMapGenerator:
  - name: paceline-common
    literals:
      - PACELINE_LOG_FORMAT=json
      - PACELINE_HEALTH_PORT=8086
      - PACELINE_DRAIN_TIMEOUT=60
  - name: paceline-gateway
    literals:
      - PACELINE_VERIFIER=paceline-verifier:50052
      - PACELINE_API_KEY_FILE=/etc/paceline/api-keys/keys
  - name: paceline-verifier
    literals:
      - PACELINE_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
      - PACELINE_PROPOSER=paceline-proposer:50053
  - name: paceline-proposer
    literals:
      - PACELINE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
