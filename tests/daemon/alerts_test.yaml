# For `promtool test rules`. Host "good" must raise nothing, and host "bad" every alert.
rule_files: [../../config/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="good"}', values: 1x20}
      - {series: 'up{instance="bad"}', values: 1x5 0x14}
      - {series: 'up{instance="no musterd"}', values: 0x20}
      - {series: 'muster_build_info{instance="good",version="1"}', values: 1x20}
      - {series: 'muster_build_info{instance="bad",version="1"}', values: 1x5}
      - {series: 'muster_barriers{instance="good",state="late"}', values: 1x20}
      - {series: 'muster_barriers{instance="bad",state="late"}', values: 1x20}
      - {series: 'muster_longest_wait_seconds{instance="good"}', values: 20x20}
      - {series: 'muster_longest_wait_seconds{instance="bad"}', values: 0+60x20}
      - {series: 'muster_barriers_broken_total{instance="good",cause="aborted"}', values: 0+1x20}
      - {series: 'muster_barriers_broken_total{instance="good",cause="died"}', values: 3x20}
      - {series: 'muster_barriers_broken_total{instance="bad",cause="died"}', values: 0x15 1x4}
      - {series: 'muster_requests_refused_total{instance="good",cause="taken"}', values: 0+1x20}
      - {series: 'muster_requests_refused_total{instance="bad",cause="limit"}', values: 0+1x20}
      - {series: 'muster_descriptors{instance="good"}', values: 10x20}
      - {series: 'muster_descriptors{instance="bad"}', values: 85x20}
      - {series: 'muster_descriptors_limit{instance="good"}', values: 100x20}
      - {series: 'muster_descriptors_limit{instance="bad"}', values: 100x20}
      - {series: 'muster_skewed_ranks{instance="good"}', values: 0x18 1x1}
      - {series: 'muster_skewed_ranks{instance="bad"}', values: 1x20}
      - {series: 'muster_config_last_reload_successful{instance="good"}', values: 1x20}
      - {series: 'muster_config_last_reload_successful{instance="bad"}', values: 0x20}
      - {series: 'muster_store_up{instance="good"}', values: 1x17 0x2}
      - {series: 'muster_store_up{instance="bad"}', values: 0x20}
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="bad"}', value: 8}
