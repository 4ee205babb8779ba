# For Prometheus. Every node reports every consumer, so each rule takes the greatest. The nodes' job is named weirgate.
groups:
  - name: weirgate
    rules:
      - alert: WeirgateNodeDown
        expr: up{job="weirgate"} == 0 or weirgate_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve"
          description: Its /readyz and its log say why.
      - alert: WeirgateConsumerStopped
        # A damaged file stops a table, and has its own alert.
        expr: >-
          max by (job, stream, kind, name) (weirgate_consumer_partitions{status="stopped"}) > 0
          unless on (job, stream, kind, name) weirgate_table_damaged_offsets > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} of {{ $labels.stream }} has stopped, and will not go on by itself"
          description: "Run: weirgate lag {{ $labels.stream }}"
      - alert: WeirgateTableDamaged
        expr: max by (job, stream, name) (weirgate_table_damaged_offsets) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "table {{ $labels.name }} has damaged files that it cannot rebuild"
          description: "Restore them, or give up their rows. To see which, run: weirgate table segments {{ $labels.name }}"
      - alert: WeirgateRecordsAtRisk
        expr: max by (job, stream, kind, name) (weirgate_consumer_at_risk_offsets) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "retention will soon remove records that {{ $labels.kind }} {{ $labels.name }} has not finished"
          description: "Raise the limit of {{ $labels.stream }}, or fix the consumer."
      - alert: WeirgateRecordsLost
        expr: max by (job, stream, kind, name) (delta(weirgate_consumer_lost_offsets[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} of {{ $labels.stream }} has lost records"
          description: "Run: weirgate lag {{ $labels.stream }}"
      - alert: WeirgateGroupNotWorking
        expr: max by (job, stream, name, status) (weirgate_consumer_partitions{kind="group", status=~"no-readers|outage"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "group {{ $labels.name }} of {{ $labels.stream }} has work, and does none: {{ $labels.status }}"
          description: "Run: weirgate group show {{ $labels.stream }} {{ $labels.name }}"
      - alert: WeirgateKeysHeld
        expr: max by (job, stream, name) (weirgate_group_held_keys) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "group {{ $labels.name }} of {{ $labels.stream }} has held keys"
          description: "Run: weirgate group show {{ $labels.stream }} {{ $labels.name }}"
      - alert: WeirgateFallingBehind
        # A held key keeps the age growing, and has its own alert.
        expr: >-
          max by (job, stream, kind, name) (weirgate_consumer_oldest_age_seconds{kind!="cursor"}) > 900
          unless on (job, stream, kind, name) weirgate_consumer_partitions{status=~"held|paused"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} of {{ $labels.stream }} is over 15 minutes behind"
          description: "Run: weirgate lag {{ $labels.stream }}"
      - alert: WeirgateConsumerInTrouble
        expr: >-
          max by (job, stream, kind, name, status) (
            weirgate_consumer_partitions{status="unknown"} or weirgate_consumer_partitions{kind="table", status="retrying"}
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.name }} of {{ $labels.stream }} is {{ $labels.status }}"
          description: "Run: weirgate lag {{ $labels.stream }}"
      - alert: WeirgateNewDeadLetters
        expr: max by (job, stream, name) (increase(weirgate_group_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "group {{ $labels.name }} of {{ $labels.stream }} has new dead letters"
          description: "Fix the cause, then run: weirgate group redrive {{ $labels.stream }} {{ $labels.name }}"
      - alert: WeirgateRecordsRejected
        # Answers are incomplete until the rejects are dismissed. That lowers the count, so its growth would miss new ones.
        expr: max by (job, name) (weirgate_table_rejected_records) > 0
        labels: {severity: warning}
        annotations:
          summary: "records did not fit table {{ $labels.name }}, so its answers are incomplete"
          description: "Run: weirgate table rejects {{ $labels.name }}. Once they are dealt with, add --dismiss."
      - alert: WeirgateTableUnmatched
        expr: max by (job, stream, name) (weirgate_consumer_partitions{kind="table", status="unmatched"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "table {{ $labels.name }} makes rows of nulls, because no field of its records is a column"
          description: "Run: weirgate table show {{ $labels.name }}"
      - alert: WeirgateCallsFail
        expr: >-
          sum by (job, instance) (rate(weirgate_calls_total{outcome="failed"}[5m]))
          / sum by (job, instance) (rate(weirgate_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fails over 5% of its calls"
          description: Look at its disk, at Kafka, and for tables that are too stale.
      - alert: WeirgateMetricsIncomplete
        expr: max by (job) (weirgate_scrape_complete) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: some streams or consumers are missing from the metrics, and so from these alerts
          description: "Run: weirgate lag"
