//! Who made a call, and the checks of that caller's rights.

use std::sync::Arc;

use weirgate_api::text::{cut, printable};
use weirgate_api::{Consumer, ConsumerKind, Error, Reason};
use weirgate_wording::Named;

use super::{Names, Role, Token};
use crate::error::Result;

const LIMITED: &str = "is limited to some names, and this tells of all";

/// Whoever made a call.
#[derive(Clone)]
pub enum Caller {
    /// The node has no tokens, or the caller can open its data folder anyway.
    Trusted,
    Bearing(Arc<Token>),
}

impl Caller {
    fn unless(&self, allows: impl Fn(&Token) -> bool, lack: impl Fn() -> String) -> Result<()> {
        match self {
            Self::Bearing(token) if !allows(token) => {
                let advice = "use another, or have it changed in the server's --tokens file";
                Err(Error::new(Reason::PermissionDenied, format!("token {} {}; {advice}", token.name, lack())))
            }
            _ => Ok(()),
        }
    }

    pub fn check_role(&self, role: Role) -> Result<()> {
        let covers = |held: &Role| match held {
            Role::Admin => role != Role::Node,
            Role::Work => matches!(role, Role::Work | Role::Read),
            _ => *held == role,
        };
        self.unless(|token| token.roles.iter().any(covers), || format!("lacks the role {}", role.name()))
    }

    pub fn check_is_a_client(&self) -> Result<()> {
        self.unless(|token| token.roles.iter().any(|role| *role != Role::Node), || "is only for nodes".into())
    }

    pub fn check_stream(&self, name: &str) -> Result<()> {
        let lack = || format!("has no right on stream {}", printable(cut(name, 249).as_bytes()));
        self.unless(|token| token.streams.iter().any(|names| names.has_stream(name)), lack)
    }

    /// Checks a stream that narrows a list. With no name, the list leaves out what the caller may not see.
    pub fn check_stream_if_named(&self, name: &str) -> Result<()> {
        if name.is_empty() { Ok(()) } else { self.check_stream(name) }
    }

    pub fn check_table(&self, name: &str) -> Result<()> {
        let lack = || format!("has no right on table {}", printable(cut(name, 100).as_bytes()));
        self.unless(|token| token.tables.iter().any(|names| names.has_table(name)), lack)
    }

    /// For a table that the caller has reached through an alias, and whose name it must not learn.
    pub fn check_table_of_alias(&self, alias: &str, table: &str) -> Result<()> {
        self.unless(|_| self.check_table(table).is_ok(), || format!("has no right on a table of alias {alias}"))
    }

    /// For a write to `letters`, which holds the dead letters of a group of `source`.
    pub fn check_may_feed(&self, letters: &str, source: &str) -> Result<()> {
        let lack = || format!("may not write to {letters}, whose dead letters are of a stream that it has no right on");
        self.unless(|_| self.check_stream(source).is_ok(), lack)
    }

    /// `change` is what a group would do from then on.
    pub fn check_may_risk_records(&self, change: &str) -> Result<()> {
        let lack = || format!("lacks the role admin, which it needs to make a group that exists {change}");
        self.unless(|_| self.check_role(Role::Admin).is_ok(), lack)
    }

    pub fn hide_name(&self, consumer: &mut Option<Consumer>) {
        let Some(consumer) = consumer else { return };
        let right = match consumer.kind() {
            ConsumerKind::Table => self.check_table(&consumer.name),
            ConsumerKind::DeadLetters => self.check_stream(consumer.name.split(' ').next().unwrap_or_default()),
            _ => Ok(()),
        };
        if right.and_then(|()| self.check_role(Role::Read)).is_err() {
            consumer.name = "(hidden)".into();
        }
    }

    pub fn check_all_streams(&self) -> Result<()> {
        self.unless(|token| token.streams.iter().any(Names::is_all), || LIMITED.into())
    }

    pub fn check_all_names(&self) -> Result<()> {
        self.check_all_streams()?;
        self.unless(|token| token.tables.iter().any(Names::is_all), || LIMITED.into())
    }
}
