# One download for the whole fleet. The default storage class must offer ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - claim.yaml

patches:
  - target: {kind: Deployment, name: paceline-(verifier|proposer)}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: every
      spec:
        template:
          spec:
            containers:
              - name: paceline
                resources:
                  requests: {ephemeral-storage: null}
            volumes:
              - name: models
                emptyDir: null
                persistentVolumeClaim: {claimName: paceline-models}
