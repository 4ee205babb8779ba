//! Translates between a stream's layout and its topic's settings.

use std::collections::BTreeMap;

use weirgate_log::StreamLayout;

/// These are a topic's settings, by their names in Kafka.
pub type TopicSettings = BTreeMap<String, String>;

/// This value of `retention.ms` or `retention.bytes` means that there is no limit.
pub const NO_LIMIT: &str = "-1";
/// This is Kafka's default `segment.bytes`, which is assumed if a topic's own cannot be read.
const DEFAULT_SEGMENT_BYTES: u64 = 1 << 30;
/// A topic is never given a smaller `segment.bytes` than this.
const MIN_SEGMENT_BYTES: u64 = 1 << 20;

/// Returns the layout of a topic that has these settings.
pub fn layout_from(partition_count: usize, settings: &TopicSettings) -> StreamLayout {
    // `NO_LIMIT` does not parse as a `u64`, and so becomes `None`.
    let number = |name: &str| settings.get(name)?.parse::<u64>().ok();
    let file_size = number("segment.bytes").unwrap_or(DEFAULT_SEGMENT_BYTES);
    let mut layout = StreamLayout::new(partition_count as u32, file_size);
    // Kafka ignores the retention settings of a topic that is only compacted.
    let applies_retention = settings.get("cleanup.policy").is_some_and(|policy| policy.contains("delete"));
    if applies_retention {
        layout.max_age = number("retention.ms");
        layout.max_size = number("retention.bytes");
    }
    layout
}

/// Returns the topic settings for a layout, leaving out those that the layout `old` has already.
pub fn settings_for(layout: StreamLayout, old: Option<StreamLayout>) -> Vec<(&'static str, String)> {
    let old_settings = old.map(all_settings_for).unwrap_or_default();
    all_settings_for(layout).into_iter().filter(|setting| !old_settings.contains(setting)).collect()
}

fn all_settings_for(layout: StreamLayout) -> Vec<(&'static str, String)> {
    let limit = |limit: Option<u64>| limit.map_or(NO_LIMIT.into(), |limit| limit.min(i64::MAX as u64).to_string());
    vec![
        ("retention.ms", limit(layout.max_age)),
        ("retention.bytes", limit(layout.max_size)),
        ("segment.bytes", layout.file_size.max(MIN_SEGMENT_BYTES).to_string()),
    ]
}
