# PostgreSQL, the service and its workers. See docs/jobs.md.
name: mini-agent

x-environment: &environment
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random text}
  # These are passed on if they are set.
  ANTHROPIC_API_KEY:
  OPENAI_API_KEY:
  GEMINI_API_KEY:
  MINI_AGENT_MODEL:
  MINI_AGENT_BASE_URL:

x-agent: &agent
  build:
    context: .
    args:
      USER_ID: ${USER_ID:-1000}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    database:
      condition: service_healthy
  cap_drop: [ALL]
  security_opt:
    - no-new-privileges:true
    # Docker's defaults stop the sandbox from making its namespaces, its mounts and its /proc.
    - seccomp=unconfined
    - apparmor=unconfined
    - systempaths=unconfined

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: agent
      POSTGRES_DB: jobs
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random text}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets up a new database listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=agent, --dbname=jobs]
      interval: 2s
      retries: 30

  service:
    <<: *agent
    command:
      - mini-agent-serve
      - --host=0.0.0.0
      - --data=/data
      - --database=postgresql://agent@database/jobs
      - --workers=0
    environment:
      <<: *environment
      MINI_AGENT_TOKEN: ${MINI_AGENT_TOKEN:?set it to a long random text}
    ports:
      - 127.0.0.1:${PORT:-8010}:8010
    volumes:
      - data:/data
      - home:/home/agent  # the transcripts of conversations
      - ${PROJECT:?set it to the absolute path of your project}:/project

  worker:
    <<: *agent
    command:
      - mini-agent-worker
      - --data=/data
      - --database=postgresql://agent@database/jobs
      - --workers=${JOBS_PER_WORKER:-4}
    environment: *environment
    depends_on:
      service:
        condition: service_healthy
    healthcheck:
      disable: true  # the image's check is of the service's port
    volumes:
      - data:/data

volumes:
  data:
  database:
  home:
