# PostgreSQL, the Prefect server, the MLflow server and one GPU worker.
# docs/how-to/run-a-fleet.md says what goes in .env.
name: dropgate

x-dropgate: &dropgate
  build: .
  image: dropgate
  init: true
  restart: unless-stopped

x-health: &health {interval: 10s, retries: 30}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: dropgate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      POSTGRES_DB: prefect
    configs:
      - {source: second-database, target: /docker-entrypoint-initdb.d/mlflow.sql}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, dropgate, -d, mlflow]

  prefect:
    <<: *dropgate
    command: prefect server start --host 0.0.0.0
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://dropgate:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING:?set it in .env, as user:password}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /data/ui  # It is unpacked at start, by an ordinary user.
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
    ports: ["${DROPGATE_BIND:-127.0.0.1}:4200:4200"]
    depends_on: {postgres: {condition: service_healthy}}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]

  mlflow:
    <<: *dropgate
    command: mlflow server --host 0.0.0.0 --artifacts-destination /data/artifacts
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://dropgate:${POSTGRES_PASSWORD}@postgres/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000,${DROPGATE_SERVER:-localhost}:5000
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: http://${DROPGATE_SERVER:-localhost}:5000
      MLFLOW_DISABLE_TELEMETRY: "true"
    ports: ["${DROPGATE_BIND:-127.0.0.1}:5000:5000"]
    volumes: ["artifacts:/data"]
    depends_on: {postgres: {condition: service_healthy}}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5000/health')"]

  worker:
    <<: *dropgate
    command: sh -c "dropgate deploy && exec dropgate worker"
    environment:
      DROPGATE_HOST: ${DROPGATE_HOST:?set it in .env, to a host of site.yaml}
      DROPGATE_SITE: /etc/dropgate/site.yaml
      DROPGATE_MLFLOW_URL: http://${DROPGATE_SERVER:-localhost}:5000
      DROPGATE_WEBHOOK: ${DROPGATE_WEBHOOK:-}
      HF_TOKEN: ${HF_TOKEN:-}
      MLFLOW_TRACKING_URI: http://mlflow:5000
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING}
      PREFECT_UI_URL: http://${DROPGATE_SERVER:-localhost}:4200
    volumes: ["worker:/data", "./site:/etc/dropgate:ro"]
    shm_size: 16gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}

configs:
  second-database: {content: CREATE DATABASE mlflow;}

volumes: {postgres: , artifacts: , worker: }
