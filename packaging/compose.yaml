# Redis with the module, MySQL with the Go example's tables, and the sync between them. From a clone:
#
#   export QUOTA_PASSWORD=$(openssl rand -hex 16)
#   docker compose --file packaging/compose.yaml up --build
#
# Keep the password, as MySQL stores it at its first start.
name: redis-quota

services:
  redis:
    build: { context: .., target: server }
    command: [--requirepass, "${QUOTA_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${QUOTA_PASSWORD:?}
    ports: ["127.0.0.1:6390:6379"]
    volumes: [redis:/data]
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      start_period: 2m
    restart: unless-stopped

  mysql:
    image: mysql:8.4
    environment:
      MYSQL_RANDOM_ROOT_PASSWORD: "yes"
      MYSQL_DATABASE: quota
      MYSQL_USER: quota
      MYSQL_PASSWORD: ${QUOTA_PASSWORD:?}
    ports: ["127.0.0.1:3306:3306"]
    volumes:
      - mysql:/var/lib/mysql
      - ../examples/go/schema.sql:/docker-entrypoint-initdb.d/schema.sql:ro
    healthcheck:
      # The server that creates the tables at the first start does not listen on TCP.
      test: mysqladmin ping --host 127.0.0.1 --silent
      interval: 2s
      start_period: 2m
    restart: unless-stopped

  sync:
    build: { context: .., target: sync }
    environment:
      REDIS_URL: redis://:${QUOTA_PASSWORD:?}@redis:6379
      DATABASE_URL: mysql://quota:${QUOTA_PASSWORD:?}@mysql/quota
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./sync.toml:/etc/redis-quota/sync.toml:ro]
    depends_on:
      redis: { condition: service_healthy }
      mysql: { condition: service_healthy }
    restart: unless-stopped

volumes:
  redis:
  mysql:
