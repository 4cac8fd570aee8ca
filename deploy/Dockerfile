# From the repository's root: docker build -f deploy/Dockerfile -t baton .
# For a machine with no GPU, add: --build-arg BUILDER=ubuntu:24.04
ARG BUILDER=nvidia/cuda:13.0.0-devel-ubuntu24.04

FROM ${BUILDER} AS build
WORKDIR /source
COPY deploy/install-packages.sh deploy/packages.txt deploy/
RUN deploy/install-packages.sh make git
COPY . .
RUN make install PREFIX=/usr DESTDIR=/staged

# The CUDA runtime is linked in, and the NVIDIA container toolkit supplies the driver.
FROM ubuntu:24.04
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /data
COPY --from=build /staged/usr/bin/ /usr/bin/
COPY --from=build /staged/usr/share/ /usr/share/
ENV XDG_CACHE_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["baton"]
CMD ["--help"]
