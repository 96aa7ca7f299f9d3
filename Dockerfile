# The module in the official image of Redis or Valkey, and the sync in an image of its own:
#
#   docker build --tag redis-quota .
#   docker build --tag redis-quota --build-arg SERVER=valkey/valkey:9.1 .
#   docker build --tag redis-quota-sync --target sync .
#   docker run --volume redis-quota:/data redis-quota --requirepass PASSWORD
#
# SERVER must be one of the images that are based on Debian.
ARG SERVER=redis:8.8

FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN make install DESTDIR=/out

FROM debian:bookworm-slim AS sync
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libssl3 && rm -rf /var/lib/apt/lists/*
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /out/usr/bin/redis-quota /usr/bin/redis-quota
USER 65534:65534
EXPOSE 9090
ENTRYPOINT ["/usr/bin/redis-quota"]
CMD ["sync", "--config", "/etc/redis-quota/sync.toml", "--listen", "0.0.0.0:9090"]

FROM ${SERVER} AS server
COPY --from=build /out/usr/lib/redis/modules/libredis_quota.so /usr/lib/redis/modules/libredis_quota.so
COPY packaging/redis.conf /etc/redis-quota/redis.conf
COPY packaging/redis-quota-entrypoint /usr/local/bin/redis-quota-entrypoint
ENTRYPOINT ["/usr/local/bin/redis-quota-entrypoint"]
