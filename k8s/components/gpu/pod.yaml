apiVersion: apps/v1
kind: Deployment
metadata:
  name: every
spec:
  # A rollout must not depend on a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: paceline
          resources:
            requests: {cpu: "4", memory: 32Gi, ephemeral-storage: 40Gi}
            limits: {cpu: null, memory: 32Gi, nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm} # ranks on one host talk through it
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
