# Ranks talk to each other on ports that they choose as they start.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-group
spec:
  podSelector:
    matchLabels: {leaderworkerset.sigs.k8s.io/name: paceline-group}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {leaderworkerset.sigs.k8s.io/name: paceline-group}
  egress:
    - to:
        - podSelector:
            matchLabels: {leaderworkerset.sigs.k8s.io/name: paceline-group}
    - ports: [{port: 443}] # the model hub
