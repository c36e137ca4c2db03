# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
#
# The defaults fit a verifier and up to two proposers on the first NVIDIA GPU.
services:
  verifier:
    build: {target: model-cuda}
    environment:
      PACELINE_DEVICE: cuda
      PACELINE_GPU_MEMORY_UTILIZATION: ${VERIFIER_GPU_MEMORY:-0.7}
    shm_size: 1g # ranks on one host talk through it
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  proposer:
    build: {target: model-cuda}
    environment:
      PACELINE_DEVICE: cuda
      PACELINE_GPU_MEMORY_UTILIZATION: ${PROPOSER_GPU_MEMORY:-0.1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${PROPOSER_GPU:-0}"], capabilities: [gpu]}]
