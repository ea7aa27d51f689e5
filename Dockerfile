FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY requirements requirements
COPY proto proto
COPY txcoord txcoord
COPY coordinator coordinator
COPY participant_sdk participant_sdk
# The constraints pin each dependency to the version that the tests ran with.
RUN python -m venv /opt/txcoord \
    && /opt/txcoord/bin/pip install --no-cache-dir -c requirements/dev.txt ".[postgres]"

FROM python:3.11-slim
RUN install -d -o 10001 -g 10001 -m 0700 /var/lib/txcoord
COPY --from=build /opt/txcoord /opt/txcoord
ENV PATH=/opt/txcoord/bin:$PATH
ENV TXCOORD_DATA_DIR=/var/lib/txcoord
USER 10001:10001
VOLUME /var/lib/txcoord
# It listens on the container's own loopback until told otherwise: see docs/operate/deploy.md.
EXPOSE 7420 7421
HEALTHCHECK --interval=10s --timeout=8s --start-period=30s CMD ["txcoord", "ready"]
ENTRYPOINT ["txcoord"]
CMD ["serve"]
