groups:
  - name: sublet
    rules:
      - alert: SubletHasNoLeader
        # Only the leading replica has this series.
        expr: absent(sublet_queue_depth)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of Sublet's operator leads, or none is scraped. Tenants are not repaired or woken.
      - alert: SubletReconcilesFail
        expr: sum(rate(sublet_reconciles_total{result="error"}[10m])) / sum(rate(sublet_reconciles_total[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of Sublet's reconciles fail. The operator's log says why.
      - alert: SubletTenantNotReady
        expr: max by (virtual_cluster) (sublet_tenant_ready{reason!="Paused"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.virtual_cluster }} is not Ready. `sublet status` says why."
      - alert: SubletTenantAtRisk
        expr: max by (virtual_cluster) (sublet_tenant_at_risk) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The data of {{ $labels.virtual_cluster }} is at risk, or its redundancy is gone. `sublet status` says why."
      - alert: SubletAnnotationsDropped
        expr: max by (virtual_cluster) (sublet_tenant_annotations_dropped) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.virtual_cluster }} is served without annotations that may restrict it. `sublet status` names them."
      - alert: SubletDrainHeld
        expr: max by (reason) (sublet_drain_holds and on (instance) sublet_queue_depth) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Tenants' pods hold up a drain. `sublet drain-check` says whose.
      - alert: SubletSyncSlow
        expr: histogram_quantile(0.99, sum by (virtual_cluster, le) (rate(sublet_syncer_delay_seconds_bucket[10m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The syncer of {{ $labels.virtual_cluster }} takes over 5 s to act on changes."
      - alert: SubletCertificateExpiring
        # A former leader still tells of tenants that have gone since.
        expr: >-
          max by (virtual_cluster, kind) (sublet_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
          and on (virtual_cluster) sublet_tenant_ready
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A certificate of {{ $labels.virtual_cluster }} expires within a week."
      - alert: SubletBackupFailed
        expr: max by (virtual_cluster) (sublet_backup_last_failed) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last backup of {{ $labels.virtual_cluster }} failed. Its VirtualClusterBackup says why."
      - alert: SubletBackupOverdue
        # A tenant's admin cannot silence it with a pause if the class requires backups.
        expr: >-
          max by (virtual_cluster) (sublet_backup_overdue) == 1
          unless on (virtual_cluster)
          (sublet_tenant_ready{reason=~"Asleep|Paused"} unless on (virtual_cluster) sublet_backup_required)
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "A scheduled backup of {{ $labels.virtual_cluster }} is two hours late."
      - alert: SubletStoreFilling
        expr: >-
          max by (virtual_cluster) (etcd_mvcc_db_total_size_in_bytes{job="sublet-etcd"}
          / etcd_server_quota_backend_bytes{job="sublet-etcd"}) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The store of {{ $labels.virtual_cluster }} has used over 80% of its quota."
