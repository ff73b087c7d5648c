# Prometheus alert rules for musterd. List this file under rule_files.
groups:
  - name: muster
    rules:
      - alert: MusterDown
        expr: up == 0 and on (job, instance) last_over_time(muster_build_info[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: musterd on {{ $labels.instance }} does not answer, so no barrier can be opened.
          action: Run 'systemctl status musterd' there.

      - alert: MusterStoreDown
        expr: muster_store_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: musterd on {{ $labels.instance }} cannot use the store, so no barrier can span hosts.
          action: Run 'muster doctor' there.

      - alert: MusterBarrierStuck
        expr: muster_barriers{state="late"} > 0 and ignoring (state) muster_longest_wait_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: Ranks on {{ $labels.instance }} have waited for more than five minutes.
          action: Run 'muster why' there.

      - alert: MusterBarrierBroken
        expr: increase(muster_barriers_broken_total{cause!="aborted"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A barrier on {{ $labels.instance }} broke ({{ $labels.cause }}).
          action: Run 'muster why' there.

      - alert: MusterLimitReached
        expr: increase(muster_requests_refused_total{cause="limit"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: musterd on {{ $labels.instance }} turned a user away at a limit.
          action: Look for a leak with 'muster status', or raise the limits in the config.

      - alert: MusterDescriptorsLow
        expr: muster_descriptors / muster_descriptors_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: musterd on {{ $labels.instance }} is running out of file descriptors.
          action: Raise LimitNOFILE with 'systemctl edit musterd'.

      - alert: MusterClockSkew
        expr: muster_skewed_ranks > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: A rank's clock on {{ $labels.instance }} is off, so its lateness is misreported.
          action: Run 'muster status' and 'muster doctor' there.

      - alert: MusterReloadFailed
        expr: muster_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: musterd on {{ $labels.instance }} still runs with its old settings.
          action: Run 'journalctl -u musterd' there.
