# Mutual TLS between the services, from a Secret with the keys that cert-manager writes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: paceline-common
    behavior: merge
    literals:
      - PACELINE_MTLS_CERTFILE=/etc/paceline/mtls/tls.crt
      - PACELINE_MTLS_KEYFILE=/etc/paceline/mtls/tls.key
      - PACELINE_MTLS_CA_CERTS=/etc/paceline/mtls/ca.crt

patches:
  - target: {kind: Deployment}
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
                volumeMounts:
                  - {name: mtls, mountPath: /etc/paceline/mtls, readOnly: true}
            volumes:
              - name: mtls
                secret: {secretName: paceline-mtls}
