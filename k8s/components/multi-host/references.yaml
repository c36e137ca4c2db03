# Where a LeaderWorkerSet names ConfigMaps, so that Kustomize adds their hashes there too. No `kind` is
# given, because Kustomize would compare it with the object's original one.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/envFrom/configMapRef/name
      - path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name
