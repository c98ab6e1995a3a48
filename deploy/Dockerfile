# From the project's root: docker build -f deploy/Dockerfile -t fedext .
# On a Jetson, give as BASE an image that has Python 3.11 or later and a PyTorch built for the board.
ARG BASE=python:3.12-slim
FROM ${BASE}

COPY pyproject.toml README.md LICENSE /src/
COPY fedext /src/fedext
# torchvision would make pip replace a PyTorch that the base has.
RUN if python3 -m pip show --quiet torch; then wanted=/src; else wanted='/src[vision]'; fi \
    && python3 -m pip install --no-cache-dir "$wanted" && rm -r /src

# The container runs as the bundle's owner, who has neither a home nor a name in it.
ENV HOME=/tmp USER=fedext
WORKDIR /bundle
ENTRYPOINT ["fedext"]
