# In the checkout: docker build -f docs/deploy/Dockerfile -t tercet .
FROM python:3.12-slim AS build
WORKDIR /checkout
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY scheduler scheduler
COPY model_repo model_repo
COPY server server
# Add the packages that your models import.
RUN python -m venv /opt/tercet && /opt/tercet/bin/pip install --no-cache-dir '.[onnx]'

FROM python:3.12-slim
RUN useradd --uid 1000 --create-home tercet
COPY --from=build /opt/tercet /opt/tercet
ENV PATH=/opt/tercet/bin:$PATH
USER 1000
EXPOSE 8000 8001 8002
# With no shell in between, SIGTERM reaches the server.
ENTRYPOINT ["tercet", "serve", "--http-address=0.0.0.0", "--grpc-address=0.0.0.0", "--metrics-address=0.0.0.0"]
CMD ["--model-repository=/models"]
