# One server with all of the host's AMD GPUs. docs/deployment.md has the steps.
name: teletensor

services:
  server:
    extends: {file: compose.yaml, service: server}
    image: teletensor:rocm
    build:
      target: rocm
    deploy: !reset null
    devices: [/dev/kfd, /dev/dri]
    group_add:
      - ${RENDER_GID:?set it to what `stat -c %g /dev/kfd` prints}

volumes:
  state:
