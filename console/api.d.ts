// The JSON form of crates/api/proto/weirgate/v1, as far as the console uses it.

/** A 64-bit integer. It is a bigint where a number would round it. */
type Int = number | bigint;

declare namespace Api {
  type Base64 = string;

  interface Calls {
    "Streams/ListStreams": { streams: Stream[] };
    "Streams/GetStream": Stream;
    "Streams/GetLag": { lags: Lag[] };
    "Streams/Subscribe": SubscribeResponse;
    "Groups/ListGroups": { groups: Group[] };
    "Groups/GetGroup": Group;
    "Groups/PauseGroup": Group;
    "Groups/ResumeGroup": Group;
    "Groups/RetryRecords": { records: Int };
    "Groups/SkipRecords": { records: Int };
    "Groups/Redrive": { records: Int };
    "Tables/ListTables": { tables: Table[] };
    "Tables/ListAliases": { aliases: Alias[] };
    "Tables/GetTable": Table;
    "Tables/UpdateTable": Table;
    "Tables/PauseTable": Table;
    "Tables/ResumeTable": Table;
    "Tables/ListSegments": { segments: Segment[] };
    "Tables/ListReplicas": { replicas: Replica[] };
    "Tables/ListRejects": { rejects: Reject[] };
    "Tables/DismissRejects": { dismissed: Int };
    "Tables/DropDamagedSegments": Table;
    "Tables/Query": { columns: Column[]; freshness?: Freshness; rows: string };
    "Nodes/ListNodes": { nodes: Node[] };
  }

  interface Record {
    offset: Int;
    timestamp?: Int;
    key?: Base64;
    value?: Base64;
    headers: { name: string; value?: Base64 }[];
  }

  interface SubscribeResponse {
    stream_id: string;
    spans: Span[];
    partition: number;
    records: Record[];
    next: Int;
    decode_errors: DecodeError[];
  }

  interface DecodeError {
    index: number;
    reason: string;
  }

  interface Span {
    partition: number;
    next: Int;
    end: Int;
  }

  interface Stream {
    stream: string;
    partitions: Partition[];
    settings?: { retention: string; max_age_ms?: Int; max_size?: Int };
  }

  interface Partition {
    partition: number;
    start: Int;
    end: Int;
    error: string;
    bytes?: Int;
    held_by?: Consumer;
  }

  interface Consumer {
    kind: string;
    name: string;
    position: Int;
  }

  interface Pace {
    rate: number;
    catch_up_ms?: Int;
  }

  interface Lag {
    stream: string;
    partition: number;
    consumer: Consumer;
    end: Int;
    lag: Int;
    status: string;
    reason: string;
    oldest_age_ms?: Int;
    pace?: Pace;
    lost: Int;
    at_risk: Int;
    rejected: Int;
    skipped: Int;
    damaged: Int;
  }

  interface Group {
    stream: string;
    group: string;
    settings: GroupSettings;
    paused: boolean;
    readers: number;
    progress: Progress;
    partitions: GroupPartition[];
    top_keys: KeyStatus[];
    oldest_age_ms?: Int;
    last_error: string;
  }

  interface GroupSettings {
    order: string;
    attempts: number;
    backoff_ms: Int;
    lease_ms: Int;
    on_failure: string;
    dead_letter: string;
    on_loss: string;
    partition_in_flight: Int;
    kafka_group?: string;
  }

  interface Progress {
    lag: Int;
    runnable: Int;
    runnable_keys: Int;
    redriven: Int;
    running: Int;
    delayed: Int;
    held: Int;
    dead: Int;
    lost: Int;
    dead_total: Int;
    redriving: Int;
    dropped: Int;
  }

  interface GroupPartition {
    partition: number;
    floor: Int;
    end: Int;
    progress: Progress;
    condition: string;
    reason: string;
    pace?: Pace;
    mirror_error: string;
  }

  interface KeyStatus {
    key?: Base64;
    partition: number;
    offset: Int;
    state: string;
    waiting: Int;
    attempt: number;
    error: string;
    retry_in_ms?: Int;
    key_text?: string;
  }

  interface Column {
    name: string;
    type: string;
  }

  interface Table {
    table: string;
    stream: string;
    columns: Column[];
    upsert: boolean;
    primary_key: string[];
    version_column: string;
    settings: TableSettings;
    paused: boolean;
    rows: Int;
    rejects: Int;
    skipped: Int;
    segments: Int;
    bytes: Int;
    unknown_fields: { name: string; records: Int }[];
    partitions: Lag[];
    null_markers: string[];
    envelope: string;
    schema_file: string;
  }

  interface TableSettings {
    segment_rows: Int;
    segment_bytes: Int;
    segment_age_ms: Int;
    max_age_ms?: Int;
    staleness: string;
    on_loss: string;
    replicas: number;
    on_reject: string;
    evolve?: boolean;
  }

  interface Segment {
    partition: number;
    start: Int;
    end: Int;
    state: string;
    rows: Int;
    rejects: Int;
    file: string;
    bytes: Int;
    replicas: { node: string; source: string }[];
  }

  interface Replica {
    partition: number;
    node: string;
    state: string;
    position?: Int;
    lag?: Int;
    report_age_ms?: Int;
    reason: string;
  }

  interface Alias {
    name: string;
    targets: { table: string; percent?: number }[];
  }

  interface Reject {
    partition: number;
    record: Record;
    reason: string;
  }

  interface Freshness {
    mark: string;
    staleness_ms?: Int;
    complete_as_of?: Int;
    lag?: Int;
    newest_record?: Int;
    tables: string[];
    nodes: string[];
    uncommitted: Int;
    missing: Int;
    rejected: Int;
    complete?: boolean;
  }

  interface Node {
    node: string;
    address: string;
    shards: number[];
    alive: boolean;
    joining: boolean;
    has_store: boolean;
  }
}
