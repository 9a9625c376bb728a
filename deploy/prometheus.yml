global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# Each replica is scraped on its own. With a key, add `authorization: {credentials_file: FILE}`.
scrape_configs:
  - job_name: attnd
    dns_sd_configs:
      - {names: [attnd], type: A, port: 8080}
