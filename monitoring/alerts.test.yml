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
            exp_annotations: {summary: retention overtook group g of s, description: "Run: weirgate lag s"}
