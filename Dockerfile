FROM python:3.12-slim

ENV OMP_NUM_THREADS=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore \
    UV_NO_CACHE=1 UV_SYSTEM_PYTHON=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=constraints.txt

WORKDIR /src
COPY constraints.txt pyproject.toml ./
# PyTorch's CPU build is a tenth of the size of PyPI's. An empty value selects PyPI's.
ARG TORCH_BACKEND=cpu
RUN pip install --constraint constraints.txt uv \
    && uv pip install ${TORCH_BACKEND:+--torch-backend $TORCH_BACKEND} --requirements pyproject.toml
COPY README.md LICENSE ./
COPY orcast orcast
RUN uv pip install --no-deps . \
    && useradd --create-home --uid 10001 orcast \
    && install --directory --owner orcast /data

# The notifier's state, the HL7 store, revoked sessions and the pseudonym key must outlive the container.
ENV XDG_STATE_HOME=/data/state
USER orcast
WORKDIR /data
ENTRYPOINT ["orcast"]
CMD ["--help"]
