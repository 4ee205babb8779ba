//! Runs each file of `tests/transcripts`: lines of commands, each followed by what it caused, indented.
//! `WEIRGATE_REWRITE=1` writes the files anew; read the diff before you keep it.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;

use prost::Message;
use weirgate_api::*;
use weirgate_dispatch::{
    Action, Budget, DeliveryState, Dispatcher, Intervention, Link, Millis, Selection, Settings, Verb,
};
use weirgate_ids::{Epoch, GroupId, ReaderId, SeatId};
use weirgate_peers as peers;
use weirgate_wording::Named;

use crate::stream::Stream;

/// Speaks the protocol to the letter, and gives verdicts only when told.
#[derive(Default)]
struct Reader {
    link: Option<Link>,
    credit: weirgate_dispatch::Credit,
    seat: u64,
    sequence: u64,
    claims: Vec<Claim>,
    unconfirmed: Vec<Verdicts>,
}

struct Rig {
    now: Millis,
    given: GroupSettings,
    budget: Budget,
    stream: Stream,
    dispatcher: Dispatcher,
    epoch: u64,
    durable: DeliveryState,
    /// While set, commits wait for the command `commit`.
    holds_commits: bool,
    shows_reads: bool,
    is_paused: bool,
    readers: BTreeMap<String, Reader>,
    requests: VecDeque<(Link, u64, seat_request::Message)>,
    connections: u64,
    out: String,
}

fn named<T: Named>(name: &str) -> T {
    T::from_name(name).unwrap()
}

fn numbers(words: &[&str]) -> Vec<u64> {
    let range = |word: &&str| {
        word.split_once("..").map_or_else(
            || word.parse().ok().map(|one: u64| one..one + 1),
            |(a, b)| Some(a.parse().ok()?..b.parse().ok()?),
        )
    };
    words.iter().filter_map(range).flatten().collect()
}

impl Rig {
    fn new() -> Self {
        let settings = Settings::new(&GroupSettings::default(), false);
        let mut dispatcher = Dispatcher::new(0, Epoch(1), DeliveryState::default(), settings, 1);
        dispatcher.begin(0, GroupId(1), 0, settings);
        Self {
            now: 0,
            given: GroupSettings::default(),
            budget: Budget { records: 1 << 20, keys: 1 << 20, errors: 1 << 20 },
            stream: Stream { offsets_in_a_read: 30, ..Stream::default() },
            dispatcher,
            epoch: 1,
            durable: DeliveryState::default(),
            holds_commits: false,
            shows_reads: false,
            is_paused: false,
            readers: BTreeMap::new(),
            requests: VecDeque::new(),
            connections: 0,
            out: String::new(),
        }
    }

    fn say(&mut self, line: impl std::fmt::Display) {
        writeln!(self.out, "    {line}").unwrap();
    }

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
        self.dispatcher
            .handle_settings(self.now, Settings { has_ranges: true, ..Settings::new(&self.given, self.is_paused) });
    }

    fn obey(&mut self, words: &[&str]) {
        let (now, bounds) = (self.now, self.stream.bounds());
        match words {
            ["set", settings @ ..] => {
                settings.iter().filter_map(|it| it.split_once('=')).for_each(|(name, value)| self.set(name, value))
            }
            // `-` has no key, `_` is a gap, and `a*3` is three records.
            ["append", keys @ ..] => {
                for (key, count) in keys.iter().map(|key| key.split_once('*').unwrap_or((key, "1"))) {
                    let record = (key != "_").then(|| (key != "-").then(|| key.into()));
                    self.stream.records.extend(vec![record; count.parse().unwrap()]);
                }
                self.dispatcher.handle_bounds(self.stream.bounds());
            }
            ["compact", offsets @ ..] => {
                numbers(offsets).into_iter().for_each(|offset| self.stream.records[offset as usize] = None)
            }
            ["trim", start] => self.stream.start = start.parse().unwrap(),
            ["truncate", end] => self.stream.records.truncate(end.parse().unwrap()),
            ["wait", duration] => self.wait(text::millis(text::parse_duration(duration).unwrap())),
            ["commit"] => self.commit(),
            ["restart"] => {
                self.epoch += 1;
                self.dispatcher = Dispatcher::new(
                    now,
                    Epoch(self.epoch),
                    self.durable.clone(),
                    Settings::new(&self.given, false),
                    self.epoch,
                );
                self.readers.values_mut().for_each(|reader| reader.link = None);
            }
            ["status"] => self.status(),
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
                let taken = self.dispatcher.redrive(self.stream.letters(), usize::MAX, false).unwrap();
                self.say(format_args!("redriven {taken:?}"));
            }
            ["operator", verb, offsets @ ..] => {
                let offsets = self.dispatcher.select(&Selection::Offsets(numbers(offsets)));
                let verb = match *verb {
                    "skip" => Verb::Skip,
                    "drop" => Verb::Drop,
                    _ => Verb::Retry,
                };
                let Intervention { count, pending, .. } = self.dispatcher.intervene(verb, offsets);
                self.say(format_args!("acted on {count}, must wait for {pending:?}"));
            }
            [reader, verb, rest @ ..] => self.obey_reader(reader, verb, rest),
            _ => panic!("no command {words:?}"),
        }
        self.settle();
    }

    fn obey_reader(&mut self, name: &str, verb: &str, rest: &[&str]) {
        let (reader, offsets) = (self.readers.entry(name.into()).or_default(), numbers(rest));
        let option = |name: &str| rest.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let failures = |kind: FailureKind| {
            let at_least = option("at-least").is_some();
            let delay_ms =
                option("delay").or(option("at-least")).map(|delay| text::millis(text::parse_duration(delay).unwrap()));
            offsets
                .iter()
                .map(|offset| Failure { offset: *offset, kind: kind.into(), error: "oops".into(), delay_ms, at_least })
                .collect()
        };
        let id = name.bytes().fold(0, |id, byte| id << 8 | u64::from(byte));
        let batch = match verb {
            "takes" | "connects" => {
                if reader.link.is_none() || verb == "connects" {
                    self.connections += 1;
                    let link = *reader.link.insert(Link { reader: ReaderId(id), connection: self.connections });
                    self.dispatcher.handle_attach(link);
                }
                let run_length = option("length").map_or(1, |length| length.parse().unwrap());
                reader.credit = weirgate_dispatch::Credit {
                    runs: offsets.first().copied().unwrap_or(0),
                    bytes: 1 << 20,
                    run_length,
                    range_length: option("range").map_or(0, |length| length.parse().unwrap()),
                };
                return;
            }
            "finds-gaps" | "leaves-unused" => {
                let span = peers::Offsets { from: offsets[0], end: offsets[offsets.len() - 1] + 1 };
                let (gaps, unused) = if verb == "finds-gaps" { (vec![span], None) } else { (Vec::new(), Some(span)) };
                let report = peers::RangeReport { partition: 0, seat: reader.seat, gaps, unused };
                return self.dispatcher.handle_range_report(self.now, reader.link.unwrap(), report);
            }
            "vanishes" => {
                return reader.link.take().into_iter().for_each(|link| self.dispatcher.handle_detach(self.now, link));
            }
            "is-gone" => return self.dispatcher.handle_gone(self.now, ReaderId(id)),
            "forgets" => return reader.claims.retain(|claim| !offsets.contains(&claim.offset)),
            "leaves" => {
                return self.requests.push_back((
                    reader.link.unwrap(),
                    reader.seat,
                    seat_request::Message::Leave(Leave {}),
                ));
            }
            "renews" => Verdicts::default(),
            "acks" => Verdicts { acks: offsets.clone(), ..Verdicts::default() },
            "returns" => Verdicts { untried: offsets.clone(), ..Verdicts::default() },
            "starts" => Verdicts { starting: offsets.first().copied(), ..Verdicts::default() },
            "retries" => Verdicts { failures: failures(FailureKind::Retry), ..Verdicts::default() },
            "rejects" => Verdicts { failures: failures(FailureKind::Reject), ..Verdicts::default() },
            "holds" => Verdicts { failures: failures(FailureKind::Hold), ..Verdicts::default() },
            "crashes" => Verdicts { failures: failures(FailureKind::Crash), ..Verdicts::default() },
            _ => panic!("no verb {verb}"),
        };
        reader.sequence += 1;
        let batch = Verdicts { sequence: reader.sequence, ..batch };
        let is_settled =
            |claim: &&mut Claim| claim.settled_in == 0 && offsets.contains(&claim.offset) && verb != "starts";
        reader.claims.iter_mut().filter(is_settled).for_each(|claim| claim.settled_in = batch.sequence);
        reader.unconfirmed.push(batch.clone());
        self.requests.extend(reader.link.map(|link| (link, reader.seat, seat_request::Message::Verdicts(batch))));
    }

    fn wait(&mut self, millis: Millis) {
        let until = self.now + millis;
        while let Some(deadline) = self.dispatcher.poll_deadline(self.now).filter(|deadline| *deadline <= until) {
            self.now = deadline;
            self.settle();
        }
        self.now = until;
    }

    fn commit(&mut self) {
        let (ticket, delta) = self.dispatcher.take_commit();
        self.durable.apply(delta).unwrap();
        self.dispatcher.handle_committed(ticket);
    }

    fn settle(&mut self) {
        loop {
            self.dispatcher.advance(self.now, self.readers.values().any(|reader| reader.link.is_some()), self.budget);
            if let Some(action) = self.dispatcher.poll_action() {
                self.carry_out(action);
            } else if let Some((link, seat, message)) = self.requests.pop_front() {
                self.dispatcher.handle_request(self.now, link, SeatId(seat), message);
            } else if self.dispatcher.wants_commit() && !self.holds_commits {
                self.commit();
            } else if !self.offer() {
                return;
            }
        }
    }

    /// False if it changed nothing.
    fn offer(&mut self) -> bool {
        for reader in self.readers.values_mut() {
            let used = reader.link.and_then(|link| self.dispatcher.offer(self.now, link, reader.credit));
            reader.credit.runs -= used.unwrap_or_default().runs;
            reader.credit.range_length -= used.unwrap_or_default().range_length;
        }
        let actions: Vec<_> = std::iter::from_fn(|| self.dispatcher.poll_action()).collect();
        let has_changed = !actions.is_empty() || self.dispatcher.wants_commit() && !self.holds_commits;
        actions.into_iter().for_each(|action| self.carry_out(action));
        has_changed
    }

    fn carry_out(&mut self, action: Action) {
        match &action {
            Action::Read(_, from) if self.shows_reads => self.say(format_args!("read from {from}")),
            Action::WriteDeadLetters(_, dead_letter_writes) if self.stream.failure.is_none() => {
                let written =
                    Vec::from_iter(dead_letter_writes.iter().filter(|it| !self.stream.too_large.contains(&it.offset)));
                written.iter().for_each(|it| {
                    self.say(format_args!("dead letter {} after {} attempts: {}", it.offset, it.attempts, it.error))
                });
            }
            _ => {}
        }
        match action {
            Action::Send(link, reply) => self.hear(link, reply.into_response(0)),
            Action::Range(_, range) => {
                self.say(format_args!("range {:?}", range.offsets.map(|span| span.from..span.end).unwrap()))
            }
            errand => self.stream.run_errand(&mut self.dispatcher, self.now, errand, self.budget),
        }
    }

    fn hear(&mut self, link: Link, response: SeatResponse) {
        let Some((name, reader)) = self.readers.iter_mut().find(|(_, reader)| reader.link == Some(link)) else {
            return;
        };
        let line = match response.message.unwrap() {
            seat_response::Message::Recall(_) => {
                if reader.seat != response.seat {
                    *reader =
                        Reader { seat: response.seat, link: reader.link, credit: reader.credit, ..Reader::default() };
                }
                reader.sequence += 1;
                reader.unconfirmed.push(Verdicts { sequence: reader.sequence, ..Verdicts::default() });
                let report = Report {
                    epoch: response.epoch,
                    batches: reader.unconfirmed.clone(),
                    claims: reader.claims.clone(),
                };
                return self.requests.push_back((link, reader.seat, seat_request::Message::Report(report)));
            }
            seat_response::Message::Confirm(Confirm { sequence, refused, .. }) => {
                let acks =
                    reader.unconfirmed.extract_if(.., |batch| batch.sequence <= sequence).flat_map(|batch| batch.acks);
                let acks: Vec<_> = acks.filter(|offset| !refused.contains(offset)).collect();
                reader.claims.retain(|claim| claim.settled_in == 0 || claim.settled_in > sequence);
                match () {
                    () if !refused.is_empty() => format!("{name} is refused {refused:?}"),
                    () if !acks.is_empty() && self.holds_commits => format!("{name} is confirmed {acks:?}"),
                    () => return,
                }
            }
            seat_response::Message::Ended(_) if reader.claims.is_empty() && reader.unconfirmed.is_empty() => return,
            seat_response::Message::Ended(_) => format!("{name}'s seat has ended"),
            seat_response::Message::GiveBack(_) => format!("{name} is told to give back"),
            seat_response::Message::Grant(grant) => {
                let mut line = format!("{name} gets");
                for (index, (record, key_id)) in grant.records.iter().zip(&grant.key_ids).enumerate() {
                    reader.claims.push(Claim { offset: record.offset, key_id: *key_id, settled_in: 0 });
                    let follows = index > 0 && *key_id != NO_KEY_ID && grant.key_ids[index - 1] == *key_id;
                    write!(
                        line,
                        "{}{}{}",
                        if follows { "+" } else { " " },
                        String::from_utf8_lossy(record.key.unwrap_or_default()),
                        record.offset
                    )
                    .unwrap();
                    let note = grant.notes.iter().find(|note| note.index as usize == index);
                    line.extend(note.map(|note| {
                        let alone = if note.alone { ", alone" } else { "" };
                        let redriven = if note.redriven { ", redriven" } else { "" };
                        format!("(attempt {}{alone}{redriven})", note.attempt)
                    }));
                }
                line
            }
        };
        self.say(line);
    }

    fn status(&mut self) {
        let status = self.dispatcher.status(self.now, 0, 3);
        let (partition, progress) = (&status.partition, status.partition.progress.unwrap());
        let Progress { lag, runnable, running, delayed, held, dead, lost, .. } = progress;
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

#[test]
fn transcripts() {
    let files: Vec<_> = std::fs::read_dir("tests/transcripts").unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!files.is_empty());
    for path in files {
        let (expected, mut rig) = (std::fs::read_to_string(&path).unwrap(), Rig::new());
        for line in expected.lines().filter(|line| !line.starts_with(' ')) {
            writeln!(rig.out, "{line}").unwrap();
            if line.starts_with("== ") {
                rig = Rig { out: rig.out, ..Rig::new() };
            } else if !line.is_empty() && !line.starts_with('#') {
                rig.obey(&line.split_whitespace().collect::<Vec<_>>());
            }
        }
        if std::env::var_os("WEIRGATE_REWRITE").is_some() {
            std::fs::write(&path, &rig.out).unwrap();
        } else if let Some((number, (was, is))) =
            (1..).zip(expected.lines().chain([""]).zip(rig.out.lines().chain([""]))).find(|(_, (was, is))| was != is)
        {
            panic!("{}:{number}\n  expected: {was}\n  but got:  {is}", path.display());
        }
    }
}

#[test]
fn a_commit_s_size_follows_the_work_and_not_the_backlog() {
    let (mut rig, even) = (Rig::new(), String::from_iter((0..4000).step_by(2).map(|offset| format!(" {offset}"))));
    for line in ["append -*4000", "A takes 4000", format!("A acks{even}").as_str(), "set commits=held", "A acks 3001"] {
        rig.obey(&Vec::from_iter(line.split(' ')));
    }
    assert!(rig.dispatcher.state().is_finished(3001));
    let change = rig.dispatcher.take_commit().1.encoded_len();
    rig.dispatcher.begin_snapshot();
    let whole = rig.dispatcher.take_commit().1.encoded_len();
    assert!(change < 200 && whole > 2000, "one ack took {change} bytes, and the whole state {whole}");
}
