global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tallygate  # TallygateDown looks for a job with "tallygate" in its name
    static_configs:
      # Each replica's admin_listen, never a load balancer. One target covers all of a replica's workers.
      - targets: ["tallygate-1:9464", "tallygate-2:9464"]
