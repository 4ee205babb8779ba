//! Parses each command of a transcript, and carries out those for the stream, the node and the operator.

use weirgate_api::{Condition, KeyState, Progress, Seek, text};
use weirgate_dispatch::{Dispatcher, Intervention, Selection, Settings, Verb};
use weirgate_ids::Epoch;
use weirgate_wording::Named;

use super::numbers;
use super::rig::Rig;
use crate::stream::OffsetContent;

/// The command `status` shows at most this many keys.
const KEYS_SHOWN: usize = 3;

fn named<T: Named>(name: &str) -> T {
    T::from_name(name).unwrap()
}

impl Rig {
    /// Carries out one command, and all that follows from it.
    pub fn obey(&mut self, command: &str) {
        let words: Vec<_> = command.split_whitespace().collect();
        let now = self.now;
        let bounds = self.stream.bounds();
        match words.as_slice() {
            ["set", settings @ ..] => {
                for (name, value) in settings.iter().filter_map(|setting| setting.split_once('=')) {
                    self.set(name, value);
                }
            }
            ["append", keys @ ..] => self.append(keys),
            ["compact", offsets @ ..] => {
                for offset in numbers(offsets) {
                    self.stream.contents[offset as usize] = OffsetContent::Gap;
                }
            }
            ["trim", start] => self.stream.start = start.parse().unwrap(),
            ["truncate", end] => self.stream.contents.truncate(end.parse().unwrap()),
            ["wait", duration] => self.wait(text::millis(text::parse_duration(duration).unwrap())),
            ["commit"] => self.commit(),
            ["restart"] => self.restart(),
            ["status"] => self.show_status(),
            ["runnable-keys"] => {
                let progress = self.dispatcher.status(now, 0, 0).partition.progress.unwrap();
                self.say(progress.runnable_keys);
            }
            ["bounds"] => self.dispatcher.handle_bounds(bounds),
            ["end-outage"] => self.dispatcher.end_outage(now),
            ["seek", to] => {
                let Seek { skipped, repeated, .. } = self.dispatcher.seek(now, 0, to.parse().unwrap(), bounds, false);
                self.say(format_args!("skipped {skipped}, repeated {repeated}"));
            }
            ["redrive"] => {
                let taken = self.dispatcher.redrive(self.stream.dead_letters_to_redrive(), usize::MAX, false).unwrap();
                self.say(format_args!("redriven {taken:?}"));
            }
            ["operator", verb, offsets @ ..] => self.intervene(verb, offsets),
            [reader, verb, arguments @ ..] => self.obey_reader(reader, verb, arguments),
            _ => panic!("no command {words:?}"),
        }
        self.settle();
    }

    /// Changes one setting of the group, or of the rig itself.
    fn set(&mut self, name: &str, value: &str) {
        match name {
            "order" => self.given.set_order(named(value)),
            "on-failure" => self.given.set_on_failure(named(value)),
            "on-loss" => self.given.set_on_loss(named(value)),
            "attempts" => self.given.attempts = value.parse().ok(),
            "backoff" => self.given.backoff_ms = text::parse_duration(value).ok().map(text::millis),
            "lease" => self.given.lease_ms = text::parse_duration(value).ok().map(text::millis),
            "in-flight" => self.given.partition_in_flight = value.parse().ok(),
            "record-budget" => self.budget.records = value.parse().unwrap(),
            "key-budget" => self.budget.keys = value.parse().unwrap(),
            "error-budget" => self.budget.errors = value.parse().unwrap(),
            "too-large" => self.stream.too_large = numbers(&[value]),
            "paused" => self.is_paused = value == "yes",
            "commits" => self.holds_commits = value == "held",
            "reads" => self.shows_reads = value == "shown",
            "disk" => self.stream.failure = (value != "ok").then(|| value.into()),
            _ => panic!("no setting {name}"),
        }
        let settings = Settings { has_ranges: true, ..Settings::new(&self.given, self.is_paused) };
        self.dispatcher.handle_settings(self.now, settings);
    }

    /// Appends a record with each key. `-` is a record with no key, `_` is a gap, and `a*3` is three records of `a`.
    fn append(&mut self, keys: &[&str]) {
        for &word in keys {
            let (key, count) = word.split_once('*').unwrap_or((word, "1"));
            let content = match key {
                "_" => OffsetContent::Gap,
                "-" => OffsetContent::Keyless,
                _ => OffsetContent::Keyed(key.into()),
            };
            self.stream.contents.extend(vec![content; count.parse().unwrap()]);
        }
        self.dispatcher.handle_bounds(self.stream.bounds());
    }

    /// Replaces the dispatcher with a new owner's, which knows only what was committed. Every connection breaks.
    fn restart(&mut self) {
        self.epoch += 1;
        let settings = Settings::new(&self.given, false);
        let seed = self.epoch;
        self.dispatcher = Dispatcher::new(self.now, Epoch(self.epoch), self.durable.clone(), settings, seed);
        for reader in self.readers.values_mut() {
            reader.link = None;
        }
    }

    /// Retries, skips or drops records, as an operator would.
    fn intervene(&mut self, verb: &str, offsets: &[&str]) {
        let offsets = self.dispatcher.select(&Selection::Offsets(numbers(offsets)));
        let verb = match verb {
            "skip" => Verb::Skip,
            "drop" => Verb::Drop,
            _ => Verb::Retry,
        };
        let Intervention { count, pending, .. } = self.dispatcher.intervene(verb, offsets);
        self.say(format_args!("acted on {count}, must wait for {pending:?}"));
    }

    /// Writes to the output the counts that are not 0, any condition, and the keys that are held or delayed.
    fn show_status(&mut self) {
        let status = self.dispatcher.status(self.now, 0, KEYS_SHOWN);
        let partition = &status.partition;
        let Progress { lag, runnable, running, delayed, held, dead, lost, .. } = partition.progress.unwrap();
        let counts = [
            ("lag", lag),
            ("runnable", runnable),
            ("running", running),
            ("delayed", delayed),
            ("held", held),
            ("dead", dead),
            ("lost", lost),
        ];
        let counts: String =
            counts.iter().filter(|(_, count)| *count > 0).map(|(name, count)| format!(", {name} {count}")).collect();
        self.say(format_args!("floor {}, drained to {}{counts}", partition.floor, partition.drained_to));
        if partition.condition() != Condition::Ok {
            self.say(format_args!("{}: {}", partition.condition().name(), partition.reason));
        }
        for (key, _) in status.top_keys.iter().filter(|(key, _)| key.state() != KeyState::Running) {
            self.say(format_args!(
                "{} is {} after {} attempts, with {} waiting: {}",
                key.offset,
                key.state().name(),
                key.attempt,
                key.waiting,
                key.error
            ));
        }
    }
}
