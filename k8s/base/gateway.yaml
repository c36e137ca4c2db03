apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline-gateway
  labels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: gateway}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: gateway}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: gateway}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: gateway}
      containers:
        - name: paceline
          image: paceline-gateway:0.1.0
          args: [gateway]
          envFrom:
            - configMapRef: {name: paceline-common}
            - configMapRef: {name: paceline-gateway}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9101}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          # Checks liveness: readiness needs a verifier, and restarting the gateway would not bring one.
          startupProbe:
            grpc: {port: 8086, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 30
          volumeMounts:
            - {name: api-keys, mountPath: /etc/paceline/api-keys, readOnly: true}
      volumes:
        - name: api-keys
          secret: {secretName: paceline-api-keys}
---
apiVersion: v1
kind: Service
metadata:
  name: paceline-gateway
spec:
  selector: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: paceline-gateway
spec:
  maxUnavailable: 25% # rounded up
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: gateway}
