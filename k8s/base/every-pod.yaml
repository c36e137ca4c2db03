# What the three Deployments share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every
spec:
  progressDeadlineSeconds: 2100 # longer than the slowest start that the probes allow
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # their PACELINE_* variables would read as flags
      terminationGracePeriodSeconds: 80 # the pause before SIGTERM, PACELINE_DRAIN_TIMEOUT, and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: paceline
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The kubelet speaks only plaintext gRPC, so probes have a port of their own.
          readinessProbe:
            grpc: {port: 8086}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            grpc: {port: 8086, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # Until load balancers have dropped the pod, new requests still arrive.
            preStop:
              sleep: {seconds: 10}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
