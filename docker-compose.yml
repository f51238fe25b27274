# A simulated hospital through Kafka, Redis and two workers. See docs/guides/deployment.md.
name: orcast

x-orcast: &orcast
  build: .
  environment: &environment
    ORCAST_KAFKA: kafka:19092
    ORCAST_REDIS: redis://redis:6379/0
  volumes:
    - data:/data
    - ./deploy:/etc/orcast:ro
  cap_drop: [ALL]
  init: true

services:
  kafka:
    image: apache/kafka:4.1.2
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 10s
      timeout: 20s
      retries: 12

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s
      retries: 12

  history:
    <<: *orcast
    command: [simulate, --cases, "400", --seed, "1", --out, /data/history.jsonl]

  train:
    <<: *orcast
    command: [train, /data/history.jsonl, --preset, quick, --out, /data/model]
    depends_on:
      history: {condition: service_completed_successfully}

  days:
    <<: *orcast
    command: [simulate, --cases, "200", --seed, "2", --out, /data/days.jsonl]

  worker:
    <<: *orcast
    command:
      [worker, --model, /data/model, --config, /etc/orcast/settings.toml, --clock, stream, --host, 0.0.0.0, --port, "8151"]
    restart: unless-stopped
    stop_grace_period: 20s
    deploy: {replicas: 2}
    ports: ["127.0.0.1::8151"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8151/ready')"]
      interval: 10s
      timeout: 10s
      start_period: 60s
    depends_on:
      kafka: {condition: service_healthy}
      redis: {condition: service_healthy}
      train: {condition: service_completed_successfully}

  feed:
    <<: *orcast
    command: [publish, /data/days.jsonl, --speed, "120", --skip-quiet]
    depends_on:
      days: {condition: service_completed_successfully}
      worker: {condition: service_healthy}

  archive:
    <<: *orcast
    command: [archive, --out, /data/archive]
    restart: unless-stopped
    depends_on:
      kafka: {condition: service_healthy}

  # Inside a container it can't listen on loopback, so it needs tokens. Its port is published only on the host's
  # loopback, which is why plain HTTP is allowed. Add a TLS proxy before publishing it further.
  board:
    <<: *orcast
    profiles: [board]
    command:
      [board, --model, /data/model, --config, /etc/orcast/settings.toml, --clock, stream, --host, 0.0.0.0, --port, "8150"]
    restart: unless-stopped
    environment:
      <<: *environment
      ORCAST_READ_TOKEN: ${ORCAST_READ_TOKEN:-}
      ORCAST_WRITE_TOKEN: ${ORCAST_WRITE_TOKEN:-}
      ORCAST_BEHIND_TLS_PROXY: "true"
    ports: ["127.0.0.1:8150:8150"]
    depends_on:
      kafka: {condition: service_healthy}
      train: {condition: service_completed_successfully}

volumes:
  kafka:
  redis:
  data:
