# One server with all of the host's GPUs. docs/deployment.md has the steps.
name: teletensor

services:
  server:
    image: teletensor:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cuda
    restart: unless-stopped
    ports:
      - "7447:7447"
    environment:
      TELETENSOR_ADVERTISE: ${TELETENSOR_ADVERTISE:?set it to the name by which clients reach this host}
      TELETENSOR_DRAIN: 10min
    stop_grace_period: 20m30s
    volumes:
      - state:/var/lib/teletensor
    # NCCL passes tensors between sessions through shared memory, which it pins.
    shm_size: 8gb
    ulimits:
      memlock: -1
    read_only: true
    cap_drop: [ALL]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  state:
