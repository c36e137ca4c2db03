apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline-proposer
  labels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: proposer}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: proposer}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: proposer}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: proposer}
      containers:
        - name: paceline
          image: paceline-model-cpu:0.1.0
          args: [proposer]
          envFrom:
            - configMapRef: {name: paceline-common}
            - configMapRef: {name: paceline-proposer}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: paceline-hub-token, key: token, optional: true}
          ports:
            - {name: grpc, containerPort: 50053}
            - {name: metrics, containerPort: 9103}
          # The limits decide the number of threads and the size of the KV cache.
          resources:
            requests: {cpu: "2", memory: 2Gi, ephemeral-storage: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          # Half an hour to download and load the model.
          startupProbe:
            grpc: {port: 8086}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          emptyDir: {}
---
# Headless: the name has an address for each ready pod, and verifiers choose among them.
apiVersion: v1
kind: Service
metadata:
  name: paceline-proposer
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: proposer}
  ports:
    - {name: grpc, port: 50053, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: paceline-proposer
spec:
  maxUnavailable: 25% # rounded up
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: paceline, app.kubernetes.io/component: proposer}
