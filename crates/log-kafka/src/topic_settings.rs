//! Translates between a stream's layout and its topic's settings.

use std::collections::BTreeMap;

use weirgate_log::StreamLayout;

/// These are a topic's settings, by their names in Kafka.
pub type TopicSettings = BTreeMap<String, String>;

pub fn layout(partitions: usize, settings: &TopicSettings) -> StreamLayout {
    let number = |name: &str| settings.get(name)?.parse::<u64>().ok();
    let deletes = settings.get("cleanup.policy").is_some_and(|policy| policy.contains("delete"));
    let [max_age, max_size] = ["retention.ms", "retention.bytes"].map(|name| number(name).filter(|_| deletes));
    StreamLayout {
        max_age,
        max_size,
        ..StreamLayout::new(partitions as u32, number("segment.bytes").unwrap_or(1 << 30))
    }
}

/// Gives the topic settings for a layout, leaving out those that `old` has already.
pub fn settings_for(layout: StreamLayout, old: Option<StreamLayout>) -> Vec<(&'static str, String)> {
    let limit = |limit: Option<u64>| limit.map_or("-1".into(), |limit| limit.min(i64::MAX as u64).to_string());
    let all = |layout: StreamLayout| {
        [
            ("retention.ms", limit(layout.max_age)),
            ("retention.bytes", limit(layout.max_size)),
            ("segment.bytes", layout.file_size.max(1 << 20).to_string()),
        ]
    };
    all(layout).into_iter().filter(|setting| !old.is_some_and(|old| all(old).contains(setting))).collect()
}
