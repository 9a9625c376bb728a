# docker compose -f deploy/compose.yaml -f deploy/compose-bucket.yaml up -d
# Each replica gets a volume of its own, and all share the bucket that the environment names.
services:
  attnd:
    volumes: [/var/lib/attnd]
    environment:
      ATTND_DATA_DIR: /var/lib/attnd
      ATTND_DATA_LIMIT: 50G
      ATTND_STORE_URL: ${ATTND_STORE_URL:?give the bucket's URL}
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_REGION:
    stop_grace_period: 2m # unsaved caches are written after the drain
