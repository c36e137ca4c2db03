# For docker-compose.yml. Docker's DNS gives a service's name one address for each replica.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: paceline-gateway
    dns_sd_configs: [{names: [gateway], type: A, port: 9101, refresh_interval: 5s}]
  - job_name: paceline-verifier
    dns_sd_configs: [{names: [verifier], type: A, port: 9102, refresh_interval: 5s}]
  - job_name: paceline-proposer
    dns_sd_configs: [{names: [proposer], type: A, port: 9103, refresh_interval: 5s}]
