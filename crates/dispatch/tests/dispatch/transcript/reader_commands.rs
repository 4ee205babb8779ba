//! Carries out a transcript's commands for readers, such as `A acks 3`, and delivers the dispatcher's replies to them.

use std::fmt::Write;

use weirgate_api::{
    Failure, FailureKind, Grant, Leave, NO_KEY_ID, SeatResponse, Verdicts, seat_request, seat_response, text,
};
use weirgate_dispatch::{Credit, Link};
use weirgate_ids::{Offset, ReaderId};
use weirgate_peers::{self as peers, RangeReport};

use super::numbers;
use super::reader::Request;
use super::rig::Rig;

/// Returns the value of the argument that has the form `name=value`.
fn option<'a>(arguments: &[&'a str], name: &str) -> Option<&'a str> {
    arguments.iter().copied().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

/// Returns the span from the first of `offsets` to the last.
fn span_of(offsets: &[Offset]) -> peers::Offsets {
    peers::Offsets { from: offsets[0], end: offsets[offsets.len() - 1] + 1 }
}

/// Parses the arguments of `takes` and `connects`: a number of runs, and the options `length` and `range`.
fn parse_credit(arguments: &[&str]) -> Credit {
    Credit {
        runs: numbers(arguments).first().copied().unwrap_or(0),
        bytes: 1 << 20,
        run_length: option(arguments, "length").map_or(1, |length| length.parse().unwrap()),
        range_length: option(arguments, "range").map_or(0, |length| length.parse().unwrap()),
    }
}

/// Returns a batch with a failure of each offset among `arguments`. The option `delay` or `at-least` sets their delay.
fn parse_failures(kind: FailureKind, arguments: &[&str]) -> Verdicts {
    let at_least = option(arguments, "at-least").is_some();
    let delay = option(arguments, "delay").or(option(arguments, "at-least"));
    let delay_ms = delay.map(|delay| text::millis(text::parse_duration(delay).unwrap()));
    let failure = |offset| Failure { offset, kind: kind.into(), error: "oops".into(), delay_ms, at_least };
    Verdicts { failures: numbers(arguments).into_iter().map(failure).collect(), ..Verdicts::default() }
}

/// Returns the batch of verdicts that a command stands for, without its sequence number.
fn parse_verdicts(verb: &str, arguments: &[&str]) -> Verdicts {
    match verb {
        "renews" => Verdicts::default(),
        "acks" => Verdicts { acks: numbers(arguments), ..Verdicts::default() },
        "returns" => Verdicts { untried: numbers(arguments), ..Verdicts::default() },
        "starts" => Verdicts { starting: numbers(arguments).first().copied(), ..Verdicts::default() },
        "retries" => parse_failures(FailureKind::Retry, arguments),
        "rejects" => parse_failures(FailureKind::Reject, arguments),
        "holds" => parse_failures(FailureKind::Hold, arguments),
        "crashes" => parse_failures(FailureKind::Crash, arguments),
        _ => panic!("no verb {verb}"),
    }
}

/// Describes a grant as in `A gets a0+a2 b1(attempt 2)`. Each record is its key and offset, and `+` joins a run.
fn describe_grant(name: &str, grant: &Grant) -> String {
    let mut line = format!("{name} gets");
    for (index, (record, key_id)) in grant.records.iter().zip(&grant.key_ids).enumerate() {
        let continues_run = index > 0 && *key_id != NO_KEY_ID && grant.key_ids[index - 1] == *key_id;
        let separator = if continues_run { "+" } else { " " };
        let key = String::from_utf8_lossy(record.key.unwrap_or_default());
        write!(line, "{separator}{key}{}", record.offset).unwrap();
        if let Some(note) = grant.notes.iter().find(|note| note.index as usize == index) {
            let alone = if note.alone { ", alone" } else { "" };
            let redriven = if note.redriven { ", redriven" } else { "" };
            write!(line, "(attempt {}{alone}{redriven})", note.attempt).unwrap();
        }
    }
    line
}

impl Rig {
    /// Has the reader `name` do what `verb` says. A reader comes into being when it is first named.
    pub fn obey_reader(&mut self, name: &str, verb: &str, arguments: &[&str]) {
        let id = ReaderId(name.bytes().fold(0, |id, byte| (id << 8) | u64::from(byte)));
        let offsets = numbers(arguments);
        let reader = self.readers.entry(name.into()).or_default();
        let seat = reader.seat;
        match verb {
            "takes" | "connects" => {
                if reader.link.is_none() || verb == "connects" {
                    self.connection_count += 1;
                    let link = Link { reader: id, connection: self.connection_count };
                    reader.link = Some(link);
                    self.dispatcher.handle_attach(link);
                }
                reader.credit = parse_credit(arguments);
            }
            "finds-gaps" => {
                let report = RangeReport { partition: 0, seat, gaps: vec![span_of(&offsets)], unused: None };
                self.dispatcher.handle_range_report(self.now, reader.link.unwrap(), report);
            }
            "leaves-unused" => {
                let report = RangeReport { partition: 0, seat, gaps: Vec::new(), unused: Some(span_of(&offsets)) };
                self.dispatcher.handle_range_report(self.now, reader.link.unwrap(), report);
            }
            "vanishes" => {
                if let Some(link) = reader.link.take() {
                    self.dispatcher.handle_detach(self.now, link);
                }
            }
            "is-gone" => self.dispatcher.handle_reader_died(self.now, id),
            "forgets" => reader.claims.retain(|claim| !offsets.contains(&claim.offset)),
            "leaves" => {
                let message = seat_request::Message::Leave(Leave {});
                self.requests.push_back(Request { link: reader.link.unwrap(), seat, message });
            }
            _ => {
                // To say that a record is starting is no verdict on it.
                let settled = if verb == "starts" { Vec::new() } else { offsets };
                let batch = reader.add_batch(parse_verdicts(verb, arguments), &settled);
                if let Some(link) = reader.link {
                    self.requests.push_back(Request { link, seat, message: seat_request::Message::Verdicts(batch) });
                }
            }
        }
    }

    /// Hands a reply to the reader that is connected by `link`, if there is one. Replies of interest go to the output.
    pub fn deliver(&mut self, link: Link, response: SeatResponse) {
        let Some((name, reader)) = self.readers.iter_mut().find(|(_, reader)| reader.link == Some(link)) else {
            return;
        };
        let line = match response.message.unwrap() {
            seat_response::Message::Recall(_) => {
                let message = seat_request::Message::Report(reader.report(response.seat, response.epoch));
                self.requests.push_back(Request { link, seat: response.seat, message });
                return;
            }
            seat_response::Message::Confirm(confirm) => {
                let acks = reader.handle_confirm(&confirm);
                if !confirm.refused.is_empty() {
                    format!("{name} is refused {:?}", confirm.refused)
                } else if !acks.is_empty() && self.holds_commits {
                    format!("{name} is confirmed {acks:?}")
                } else {
                    return;
                }
            }
            seat_response::Message::Ended(_) if reader.is_idle() => return,
            seat_response::Message::Ended(_) => format!("{name}'s seat has ended"),
            seat_response::Message::GiveBack(_) => format!("{name} is told to give back"),
            seat_response::Message::Grant(grant) => {
                reader.handle_grant(&grant);
                describe_grant(name, &grant)
            }
        };
        self.say(line);
    }
}
