# docker build -t creche .
# For a smaller image with no CUDA, add --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
FROM python:3.13-slim

# g++ builds the CPU kernels here. It stays, since Triton compiles its launchers at start-up.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch==2.13.0
COPY . /source
RUN pip install --no-cache-dir '/source[ray]' && rm -rf /source

RUN useradd --create-home --uid 1000 creche && install -d -o creche /models
USER 1000
ENV HF_HOME=/models
EXPOSE 8000
ENTRYPOINT ["creche"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
