# Each machine starts the one service that is its own:
#   BUNDLE=/path/to/bundle OWNER=$(id -u):$(id -g) docker compose -f deploy/compose.yaml up --detach server
x-common: &common
  image: fedext
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      BASE: ${BASE:-python:3.12-slim}
  user: ${OWNER:?set OWNER to the user and group ids of the bundle's owner}
  volumes:
    - ${BUNDLE:?set BUNDLE to this machine's folder from fedext deploy init}:/bundle
  init: true
  restart: unless-stopped
  stop_grace_period: 30s

services:
  server:
    <<: *common
    profiles: [server]
    # It idles once the run is complete, or Docker would start it again. A shell passes on no signal by itself.
    entrypoint:
      - sh
      - -c
      - fedext deploy server . experiment.toml & trap 'kill $$!; wait $$!; exit $$?' TERM INT; wait $$! && exec sleep infinity
    ports:
      - ${PORT:-9092}:${PORT:-9092}

  node:
    <<: *common
    profiles: [node]
    command: [deploy, node, .]

  cuda-node:
    <<: *common
    profiles: [cuda-node]
    command: [deploy, node, .]
    runtime: nvidia
    # A Jetson opens its GPU to these groups alone. The number of render differs between systems, and 44 is video's:
    #   RENDER_GROUP=$(getent group render | cut -d: -f3)
    group_add: [video, "${RENDER_GROUP:-44}"]
    environment:
      NVIDIA_VISIBLE_DEVICES: all
      NVIDIA_DRIVER_CAPABILITIES: compute,utility
