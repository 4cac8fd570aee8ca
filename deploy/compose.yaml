# A store, a node on GPU 0 and a router. docs/deploy.md says how to make the two secrets.
name: baton

x-daemon: &daemon
  image: baton
  restart: unless-stopped
  stop_grace_period: 40s
  secrets: [cluster-key]
  environment: &environment
    BATON_CLUSTER_KEY: /run/secrets/cluster-key
    BATON_STORE: tcp://store:7001

services:
  store:
    <<: *daemon
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [store, --listen=tcp://0.0.0.0:7001, --dir=/data/store]
    volumes: [store:/data]

  node:
    <<: *daemon
    command: [node, --listen=tcp://0.0.0.0:7101]
    environment:
      <<: *environment
      BATON_MODEL: ${MODEL:-hf:unsloth/Qwen3.6-35B-A3B-MTP-GGUF:MXFP4_MOE}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: [models:/data]
    depends_on: [store] # so that it stops first, and can still write its checkpoints
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  router:
    <<: *daemon
    command: [router, --node=tcp://node:7101, --host=0.0.0.0, --api-keys=/run/secrets/api-keys]
    secrets: [cluster-key, api-keys]
    ports: [127.0.0.1:8080:8080]
    depends_on: [node]
    healthcheck:
      test: [CMD, curl, --fail, --silent, http://127.0.0.1:8080/health]
      start_period: 30m

volumes:
  store:
  models:

secrets:
  cluster-key: {file: secrets/cluster.key}
  api-keys: {file: secrets/api.keys}
