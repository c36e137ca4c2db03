apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline-verifier
spec:
  template:
    spec:
      containers:
        - name: paceline
          # The LeaderWorkerSet gives each pod the LWS_* variables.
          command:
            - torchrun
            - --nnodes=$(LWS_GROUP_SIZE)
            - --node-rank=$(LWS_WORKER_INDEX)
            - --master-addr=$(LWS_LEADER_ADDRESS)
            - --nproc-per-node=$(GPUS_A_POD)
            - --rdzv-conf=timeout=1800 # the other pods may wait for nodes and images; the default is 15 minutes
            - --shutdown-timeout=70 # torchrun would kill a draining rank after 30 s
            - --no-python
            - paceline
          args: [verifier, --tensor-parallel-size=$(GPUS_A_POD), --pipeline-parallel-size=$(LWS_GROUP_SIZE)]
          env:
            - {name: GPUS_A_POD, value: "8"} # as in the limit below
          resources:
            requests: {cpu: "16", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: "8"}
