# docker compose up       a Redis, a router, a prefill node and a decode node, on the CPU
# docker compose up gpu   one container that holds every GPU, so that KV can travel by ipc
name: baton

x-environment: &environment
  BATON_MODEL: ${BATON_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  BATON_HOST: 0.0.0.0
  BATON_CLUSTER_TOKEN: ${BATON_CLUSTER_TOKEN:?set it to the output of `openssl rand -hex 32`}
  HF_TOKEN:

x-keys: &keys
  BATON_ADMIN_KEY: ${BATON_ADMIN_KEY:?set it to the output of `openssl rand -hex 32`}
  BATON_API_KEY:

x-redis: &redis
  BATON_REDIS: redis://:${BATON_CLUSTER_TOKEN}@redis:6379

x-baton: &baton
  build: {context: .., dockerfile: deploy/Dockerfile, args: {DEVICE: cpu}}
  restart: unless-stopped
  volumes: [cache:/cache]

x-health: &health
  interval: 5s
  start_period: 30m

x-endpoint: &endpoint
  ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
  stop_grace_period: 310s  # --shutdown-timeout, and time to exit
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]

x-node: &node
  <<: *baton
  depends_on: [redis]
  environment:
    <<: [*environment, *redis]
    BATON_METRICS_PORT: 9000
    BATON_CACHE_TRANSFER_PROTOCOL: tcp  # containers cannot open each other's memory
  stop_grace_period: 70s  # --grace-period, 30 s to move sequences, and time to exit
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/health')"]

services:
  redis:
    image: redis:7.2-alpine
    command: [redis-server, --bind, 0.0.0.0, --save, "", --requirepass, "${BATON_CLUSTER_TOKEN}"]
    restart: unless-stopped

  router:
    <<: [*baton, *endpoint]
    command: [router]
    depends_on: [redis, prefill, decode]  # so that it stops first, and its streams finish
    environment:
      <<: [*environment, *keys, *redis]

  prefill:
    <<: *node
    command: [node, --splitwise-role, prefill]

  decode:
    <<: *node
    command: [node, --splitwise-role, decode]

  gpu:
    <<: [*baton, *endpoint]
    profiles: [gpu]
    build: {context: .., dockerfile: deploy/Dockerfile, args: {DEVICE: cuda}}
    command: [serve, --device, cuda]
    environment:
      <<: [*environment, *keys]
      BATON_PREFILL:
      BATON_DECODE:
      BATON_MIXED:
    shm_size: 8gb
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  cache:
