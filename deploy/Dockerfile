# An image of the embtier program. Build it in the repository's root:
#   docker build -f deploy/Dockerfile -t embtier .
# docs/guide/deploying.md says how to run it.
FROM debian:12-slim AS build
WORKDIR /source
COPY cmake/packages.sh cmake/
RUN sh cmake/packages.sh install compiler cmake library programs
COPY . .
RUN make install BUILD=/build PREFIX=/usr/local CMAKE_FLAGS=-DEMBTIER_PEERS=OFF

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
        libevent-core-2.1-7 libevent-extra-2.1-7 libevent-openssl-2.1-7 libevent-pthreads-2.1-7 \
        libcsv3 libisal2 libjansson4 liblz4-1 libssl3 liburing2 libxxhash0 zlib1g \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 999 --user-group embtier \
    && install -d -o embtier -g embtier /data
COPY --from=build /usr/local/bin/embtier /usr/local/bin/
COPY --from=build /usr/local/lib/ /usr/local/lib/
USER 999
VOLUME /data
EXPOSE 6379 9100
ENTRYPOINT ["embtier"]
# On this address the server starts only if it has a password, such as EMBTIER_PASSWORD.
CMD ["serve", "/data/store", "--follow", "--bind", "0.0.0.0", "--metrics-port", "9100"]
