# Two servers that share each cache between them. See docs/cluster.md.
#   ATTND_API_KEY=... docker compose -f deploy/compose-cluster.yaml up -d
#   attnd.Cluster(["http://127.0.0.1:8081", "http://127.0.0.1:8082"], api_key=...)
# Each server has a volume. If the environment names a bucket, they also share that.
x-server: &server
  build: ..
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  environment:
    ATTND_API_KEY: ${ATTND_API_KEY:?choose a key}
    ATTND_DATA_DIR: /var/lib/attnd
    ATTND_DATA_LIMIT: 50G
    ATTND_STORE_URL:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_REGION:
  stop_grace_period: 2m # unsaved caches are written after the drain
  deploy:
    resources:
      limits: {cpus: "2", memory: 4G} # threads and memory limits follow these

services:
  attnd-0:
    <<: *server
    ports: ["127.0.0.1:8081:8080"]
    volumes: ["data-0:/var/lib/attnd"]
  attnd-1:
    <<: *server
    ports: ["127.0.0.1:8082:8080"]
    volumes: ["data-1:/var/lib/attnd"]

volumes:
  data-0:
  data-1:
