//! Defines the flags for a group's settings, which `group create`, `group set` and `work` share.

use std::time::Duration;

use weirgate_api::{GroupSettings, OnFailure, OnLoss, Order, text};

use crate::flags::named;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Group settings")]
pub struct GroupFlags {
    /// Which records run one at a time, in order: those of a key, of a partition, or none [default: key]
    #[arg(long, value_parser = named::<Order>())]
    order: Option<Order>,

    /// How many times a record may fail [default: 5]
    #[arg(long, value_name = "N|unlimited", value_parser = attempts)]
    attempts: Option<u32>,

    /// The wait after a first failure; it doubles, up to 5m [default: 1s]
    #[arg(long, value_name = "D", value_parser = text::parse_duration)]
    backoff: Option<Duration>,

    /// How long a reader that has gone silent keeps its records [default: 30s]
    #[arg(long, value_name = "D", value_parser = text::parse_duration)]
    lease: Option<Duration>,

    /// When a record's attempts run out [default: hold; with --order none, dead-letter]
    #[arg(long, value_name = "WHAT", value_parser = named::<OnFailure>())]
    on_failure: Option<OnFailure>,

    /// Where dead letters go [default: STREAM.GROUP.dead]
    #[arg(long, value_name = "STREAM")]
    dead_letter: Option<String>,

    /// When records are removed before they are finished [default: continue]
    #[arg(long, value_name = "WHAT", value_parser = named::<OnLoss>())]
    on_loss: Option<OnLoss>,

    /// The most records of one partition that readers may hold [default: 100000]
    #[arg(long, value_name = "N")]
    partition_in_flight: Option<u64>,

    /// On Kafka, the consumer group that its progress is mirrored to [default: CLUSTER.STREAM.GROUP]
    #[arg(long, value_name = "NAME")]
    kafka_group: Option<String>,
}

/// Parses the value of `--attempts`. Returns 0 for `unlimited`, which is how the API writes "no limit".
fn attempts(text: &str) -> Result<u32, &'static str> {
    if text == "unlimited" {
        return Ok(0);
    }
    text.parse().ok().filter(|count| *count > 0).ok_or("give a number from 1, or `unlimited`")
}

impl GroupFlags {
    /// Returns the settings for the API. A flag that was not given leaves its setting unspecified.
    pub fn to_settings(&self) -> GroupSettings {
        GroupSettings {
            order: self.order.unwrap_or_default().into(),
            attempts: self.attempts,
            backoff_ms: self.backoff.map(text::millis),
            lease_ms: self.lease.map(text::millis),
            on_failure: self.on_failure.unwrap_or_default().into(),
            dead_letter: self.dead_letter.clone(),
            on_loss: self.on_loss.unwrap_or_default().into(),
            partition_in_flight: self.partition_in_flight,
            kafka_group: self.kafka_group.clone(),
        }
    }
}
