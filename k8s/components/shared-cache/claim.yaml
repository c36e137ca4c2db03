apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: paceline-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
