# docker compose -f deploy/compose.yaml up -d --scale attnd=3
# attnd is then on 127.0.0.1:8080, and Prometheus on 127.0.0.1:9090.
# There is no key, so the replicas publish no port, and HAProxy answers only to this machine's names.
# To serve other machines, put ATTND_API_KEY in the place of ATTND_ALLOW_ANONYMOUS, give it to
# Prometheus too, and then change HAProxy's `ports` and remove its ALLOWED_HOSTS.
services:
  attnd:
    build: ..
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    environment:
      ATTND_ALLOW_ANONYMOUS: "true"
      ATTND_DRAIN_DELAY_S: "5"
    stop_grace_period: 40s # the delay, and then up to 30 s for requests in flight
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "2", memory: 4G} # threads and memory limits follow these

  haproxy:
    image: docker.io/library/haproxy:2.6
    restart: unless-stopped
    ports: ["127.0.0.1:8080:8080"]
    environment:
      ALLOWED_HOSTS: "localhost 127.0.0.1 [::1] haproxy"
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    depends_on: [attnd]

  prometheus:
    image: docker.io/prom/prometheus:v2.53.4
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
