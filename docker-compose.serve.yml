# The whole live service in one container. See docs/guides/serve.md.
name: orcast-serve

services:
  orcast:
    build: .
    command:
      [serve, --config, /etc/orcast/settings.toml, --data, /data, --watch, /exports, --host, 0.0.0.0, --port, "8150"]
    # The port is published only on the host's loopback, which is why plain HTTP is allowed. Add a TLS proxy before
    # publishing it further.
    ports: ["127.0.0.1:8150:8150"]
    environment:
      ORCAST_BEHIND_TLS_PROXY: "true"
      ORCAST_READ_TOKEN: ${ORCAST_READ_TOKEN:-}
      ORCAST_WRITE_TOKEN: ${ORCAST_WRITE_TOKEN:-}
      ORCAST_RECORDS_TOKEN: ${ORCAST_RECORDS_TOKEN:-}
    volumes:
      - data:/data
      - ./deploy:/etc/orcast:ro
      - ${ORCAST_EXPORTS:-./exports}:/exports:ro
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8150/ready')"]
      interval: 10s
      timeout: 10s
      start_period: 60s
    restart: unless-stopped
    stop_grace_period: 20s
    cap_drop: [ALL]
    init: true

volumes:
  data:
