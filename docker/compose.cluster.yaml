# Three CPU servers and a client on a private network. `./dev test containers` runs on this.
name: teletensor-cluster

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile

x-server: &server
  image: teletensor:cpu
  build:
    <<: *build
    target: cpu
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 40s

x-settings: &settings
  TELETENSOR_PEERS: server1,server2,server3
  TELETENSOR_DRAIN: 20s
  TELETENSOR_THREADS: "1"

services:
  server1:
    <<: *server
    environment:
      <<: *settings
      TELETENSOR_ADVERTISE: server1
      TELETENSOR_PEER_ADDRESS: server1
    volumes:
      - state1:/var/lib/teletensor

  server2:
    <<: *server
    environment:
      <<: *settings
      TELETENSOR_ADVERTISE: server2
      TELETENSOR_PEER_ADDRESS: server2
    volumes:
      - state2:/var/lib/teletensor

  server3:
    <<: *server
    environment:
      <<: *settings
      TELETENSOR_ADVERTISE: server3
      TELETENSOR_PEER_ADDRESS: server3
    volumes:
      - state3:/var/lib/teletensor

  client:
    image: teletensor:client
    build:
      <<: *build
      target: client
    profiles: [client]

networks:
  default:
    internal: true

volumes:
  state1:
  state2:
  state3:
