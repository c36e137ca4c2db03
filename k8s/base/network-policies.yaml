# Default deny: a selected pod gets only the traffic that some policy allows. The kubelet's probes are exempt.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: paceline}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9101}, {port: 9102}, {port: 9103}]
  egress:
    # To any address: a node-local DNS cache is not a pod that could be selected.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    # Traces.
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 4317}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: gateway}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: verifier}
      ports: [{port: 50052}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-verifier
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: verifier}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: gateway}
      ports: [{port: 50052}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: proposer}
      ports: [{port: 50053}]
    - ports: [{port: 443}] # the model hub
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-proposer
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: proposer}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: verifier}
      ports: [{port: 50053}]
  egress:
    - ports: [{port: 443}] # the model hub
