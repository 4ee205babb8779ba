# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: two nodes that report one held key give one alert, and the age gives none
    interval: 1m
    input_series:
      - {series: 'weirgate_group_held_keys{job="weirgate",instance="a",stream="s",kind="group",name="g"}', values: 1+0x20}
      - {series: 'weirgate_group_held_keys{job="weirgate",instance="b",stream="s",kind="group",name="g"}', values: 1+0x20}
      - {series: 'weirgate_consumer_partitions{job="weirgate",stream="s",kind="group",name="g",status="held"}', values: 1+0x20}
      - {series: 'weirgate_consumer_oldest_age_seconds{job="weirgate",stream="s",kind="group",name="g"}', values: 901+60x20}
      - {series: 'weirgate_consumer_oldest_age_seconds{job="weirgate",stream="s",kind="table",name="t"}', values: 901+60x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: WeirgateKeysHeld, exp_alerts: []}
      - eval_time: 11m
        alertname: WeirgateKeysHeld
        exp_alerts:
          - exp_labels: {severity: warning, job: weirgate, stream: s, name: g}
            exp_annotations: {summary: group g of s has held keys, description: "Run: weirgate group show s g"}
      - eval_time: 11m
        alertname: WeirgateFallingBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: weirgate, stream: s, kind: table, name: t}
            exp_annotations: {summary: table t of s is over 15 minutes behind, description: "Run: weirgate lag s"}
  - name: an old loss is not news
    interval: 1m
    input_series:
      - {series: 'weirgate_consumer_lost_offsets{job="weirgate",stream="s",kind="group",name="g"}', values: 5+0x20 9+0x5}
    alert_rule_test:
      - {eval_time: 19m, alertname: WeirgateRecordsLost, exp_alerts: []}
      - eval_time: 22m
        alertname: WeirgateRecordsLost
        exp_alerts:
          - exp_labels: {severity: critical, job: weirgate, stream: s, kind: group, name: g}
            exp_annotations: {summary: group g of s has lost records, description: "Run: weirgate lag s"}
  - name: a damaged table gives one alert until it is fixed, and a table that stops for another cause gives its own
    interval: 1m
    input_series:
      - {series: 'weirgate_table_damaged_offsets{job="weirgate",stream="s",kind="table",name="t",instance="a"}', values: 7+0x5 0+0x5}
      - {series: 'weirgate_table_damaged_offsets{job="weirgate",stream="s",kind="table",name="t",instance="b"}', values: 7+0x5 0+0x5}
      - {series: 'weirgate_consumer_partitions{job="weirgate",stream="s",kind="table",name="t",status="stopped"}', values: 1+0x5 0+0x5}
      - {series: 'weirgate_table_damaged_offsets{job="weirgate",stream="s",kind="table",name="u"}', values: 0+0x10}
      - {series: 'weirgate_consumer_partitions{job="weirgate",stream="s",kind="table",name="u",status="stopped"}', values: 1+0x10}
    alert_rule_test:
      - eval_time: 2m
        alertname: WeirgateTableDamaged
        exp_alerts:
          - exp_labels: {severity: critical, job: weirgate, stream: s, name: t}
            exp_annotations:
              summary: table t has damaged files that it cannot rebuild
              description: "Restore them, or give up their rows. To see which, run: weirgate table segments t"
      - eval_time: 2m
        alertname: WeirgateConsumerStopped
        exp_alerts:
          - exp_labels: {severity: critical, job: weirgate, stream: s, kind: table, name: u}
            exp_annotations:
              summary: table u of s has stopped, and will not go on by itself
              description: "Run: weirgate lag s"
      - {eval_time: 7m, alertname: WeirgateTableDamaged, exp_alerts: []}
  - name: rejects give an alert until they are dismissed, and so does one that comes just after many were
    interval: 1m
    input_series:
      - {series: 'weirgate_table_rejected_records{job="weirgate",stream="s",kind="table",name="t"}', values: 100+0x20 0+0x2 1+0x5}
    alert_rule_test:
      - eval_time: 20m
        alertname: WeirgateRecordsRejected
        exp_alerts: &rejected
          - exp_labels: {severity: warning, job: weirgate, name: t}
            exp_annotations:
              summary: records did not fit table t, so its answers are incomplete
              description: "Run: weirgate table rejects t. Once they are dealt with, add --dismiss."
      - {eval_time: 22m, alertname: WeirgateRecordsRejected, exp_alerts: []}
      - {eval_time: 25m, alertname: WeirgateRecordsRejected, exp_alerts: *rejected}
  - name: a table whose fields match no column gives an alert after five minutes
    interval: 1m
    input_series:
      - {series: 'weirgate_consumer_partitions{job="weirgate",stream="s",kind="table",name="t",status="unmatched"}', values: 2+0x10}
      - {series: 'weirgate_consumer_partitions{job="weirgate",stream="s",kind="table",name="u",status="unmatched"}', values: 0+0x10}
      - {series: 'weirgate_consumer_partitions{job="weirgate",stream="s",kind="table",name="u",status="ok"}', values: 2+0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: WeirgateTableUnmatched, exp_alerts: []}
      - eval_time: 6m
        alertname: WeirgateTableUnmatched
        exp_alerts:
          - exp_labels: {severity: warning, job: weirgate, stream: s, name: t}
            exp_annotations:
              summary: table t makes rows of nulls, because no field of its records is a column
              description: "Run: weirgate table show t"
