# From the repository's root:
#
#   docker build -f tools/deploy/Dockerfile -t bulkhead .
#   docker run -p 127.0.0.1:8080:8080 -v bulkhead:/cache bulkhead serve -hf OWNER/NAME
#
# For CUDA, give as BUILDER an image that has the toolkit, and as RUNNER one that has its run-time
# libraries, both of one release of Debian or Ubuntu. Then add:
#
#   --build-arg OPTIONS="-Dcuda=enabled -Dnvcc_architectures=all"
ARG BUILDER=debian:12-slim
ARG RUNNER=debian:12-slim

FROM ${BUILDER} AS builder
ARG OPTIONS=
COPY . /source
RUN /source/tools/deploy/make-deb -Dtests=false $OPTIONS /package

FROM ${RUNNER}
COPY --from=builder /package /package
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates /package/bulkhead_*.deb \
    && rm -r /package /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /cache bulkhead
USER 10001
ENV HOME=/cache HF_HOME=/cache/huggingface LLAMA_ARG_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8080
# The broker is the first process: it takes SIGTERM, and reaps its children.
ENTRYPOINT ["bulkhead"]
CMD ["--help"]
