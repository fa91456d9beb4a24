# For `promtool test rules`: each alert fires for what is wrong, and for nothing that is not.
rule_files: [../../../../charts/sublet/monitoring/rules.yaml]
tests:
  - name: no operator
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SubletHasNoLeader"}', value: 1}
  - name: tenants that are well, asleep, paused, gone and ill
    interval: 1m
    input_series:
      - {series: 'sublet_queue_depth{instance="leader"}', values: 0+0x180}
      - {series: 'sublet_reconciles_total{result="ok"}', values: 0+1x180}
      - {series: 'sublet_reconciles_total{result="error"}', values: 0+1x180}
      - {series: 'sublet_drain_holds{instance="leader",reason="Budget"}', values: 1+0x180}
      - {series: 'sublet_drain_holds{instance="former",reason="Refused"}', values: 1+0x180}
      - {series: 'sublet_tenant_ready{virtual_cluster="well",reason="Ready"}', values: 1+0x180}
      - {series: 'sublet_tenant_ready{virtual_cluster="asleep",reason="Asleep"}', values: 1+0x180}
      - {series: 'sublet_tenant_ready{virtual_cluster="paused",reason="Paused"}', values: 0+0x180}
      - {series: 'sublet_tenant_ready{virtual_cluster="ill",reason="Crashing"}', values: 0+0x180}
      - {series: 'sublet_syncer_delay_seconds_bucket{virtual_cluster="ill",le="5"}', values: 0+0x180}
      - {series: 'sublet_syncer_delay_seconds_bucket{virtual_cluster="ill",le="15"}', values: 0+1x180}
      - {series: 'sublet_syncer_delay_seconds_bucket{virtual_cluster="ill",le="+Inf"}', values: 0+1x180}
      - {series: 'sublet_certificate_expiry_timestamp_seconds{virtual_cluster="well"}', values: 31536000+0x180}
      - {series: 'sublet_certificate_expiry_timestamp_seconds{virtual_cluster="gone"}', values: 86400+0x180}
      - {series: 'sublet_certificate_expiry_timestamp_seconds{virtual_cluster="ill"}', values: 86400+0x180}
      - {series: 'sublet_tenant_annotations_dropped{virtual_cluster="well"}', values: 0+0x180}
      - {series: 'sublet_tenant_annotations_dropped{virtual_cluster="ill"}', values: 1+0x180}
      - {series: 'sublet_tenant_at_risk{virtual_cluster="well"}', values: 0+0x180}
      - {series: 'sublet_tenant_at_risk{virtual_cluster="ill"}', values: 1+0x180}
      - {series: 'sublet_backup_last_failed{virtual_cluster="well"}', values: 0+0x180}
      - {series: 'sublet_backup_last_failed{virtual_cluster="ill"}', values: 1+0x180}
      - {series: 'sublet_backup_overdue{virtual_cluster="asleep"}', values: 1+0x180}
      - {series: 'sublet_backup_overdue{virtual_cluster="paused"}', values: 1+0x180}
      - {series: 'sublet_tenant_ready{virtual_cluster="required",reason="Paused"}', values: 0+0x180}
      - {series: 'sublet_backup_required{virtual_cluster="required"}', values: 1+0x180}
      - {series: 'sublet_backup_overdue{virtual_cluster="required"}', values: 1+0x180}
      - {series: 'sublet_backup_required{virtual_cluster="well"}', values: 1+0x180}
      - {series: 'sublet_backup_overdue{virtual_cluster="well"}', values: 0+0x180}
      - {series: 'sublet_backup_overdue{virtual_cluster="ill"}', values: 1+0x180}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="sublet-etcd",virtual_cluster="ill"}', values: 90+0x180}
      - {series: 'etcd_server_quota_backend_bytes{job="sublet-etcd",virtual_cluster="ill"}', values: 100+0x180}
    promql_expr_test:
      - expr: count by (alertname, virtual_cluster) (ALERTS{alertstate="firing"})
        eval_time: 150m
        exp_samples:
          - {labels: '{alertname="SubletReconcilesFail"}', value: 1}
          - {labels: '{alertname="SubletDrainHeld"}', value: 1}
          - {labels: '{alertname="SubletTenantNotReady",virtual_cluster="ill"}', value: 1}
          - {labels: '{alertname="SubletSyncSlow",virtual_cluster="ill"}', value: 1}
          - {labels: '{alertname="SubletCertificateExpiring",virtual_cluster="ill"}', value: 1}
          - {labels: '{alertname="SubletBackupFailed",virtual_cluster="ill"}', value: 1}
          - {labels: '{alertname="SubletBackupOverdue",virtual_cluster="ill"}', value: 1}
          - {labels: '{alertname="SubletBackupOverdue",virtual_cluster="required"}', value: 1}
          - {labels: '{alertname="SubletStoreFilling",virtual_cluster="ill"}', value: 1}
          - {labels: '{alertname="SubletAnnotationsDropped",virtual_cluster="ill"}', value: 1}
          - {labels: '{alertname="SubletTenantAtRisk",virtual_cluster="ill"}', value: 1}
