//! A [`Caller`] is whoever made a call. Each of its checks fails with `PermissionDenied`, and says what the token
//! lacks.

use std::sync::Arc;

use weirgate_api::text::{cut, printable};
use weirgate_api::{Consumer, ConsumerKind, Error, Reason};
use weirgate_wording::Named;

use super::{Names, Role, Token};
use crate::error::Result;

const LIMITED_TO_SOME_NAMES: &str = "is limited to some names, and this call reports on all of them";
/// An error quotes at most this much of a name, which has not been checked yet and may be of any length.
const MAX_QUOTED_STREAM_BYTES: usize = 249;
const MAX_QUOTED_TABLE_BYTES: usize = 100;

/// This says who made a call, as far as rights are concerned.
#[derive(Clone)]
pub enum Caller {
    /// The caller may do anything, because the node has no tokens or because the caller can open its data folder
    /// anyway.
    Trusted,
    /// The caller has shown the secret of this token, and has the token's rights.
    WithToken(Arc<Token>),
}

impl Caller {
    /// Fails if the caller has a token for which `allows` returns false. A trusted caller always passes.
    ///
    /// `lack` says what is wrong, in words that follow "token NAME" in the error.
    fn require(&self, allows: impl Fn(&Token) -> bool, lack: impl Fn() -> String) -> Result<()> {
        match self {
            Self::WithToken(token) if !allows(token) => {
                let advice = "use another, or have it changed in the server's --tokens file";
                Err(Error::new(Reason::PermissionDenied, format!("token {} {}; {advice}", token.name, lack())))
            }
            _ => Ok(()),
        }
    }

    /// Fails unless the caller has `role`, or a role that includes it.
    pub fn check_role(&self, role: Role) -> Result<()> {
        let lack = || format!("lacks the role {}", role.name());
        self.require(|token| token.roles.iter().any(|held| held.includes(role)), lack)
    }

    /// Fails unless the caller has some role other than `node`.
    pub fn check_is_a_client(&self) -> Result<()> {
        self.require(|token| token.roles.iter().any(|role| *role != Role::Node), || "is only for nodes".into())
    }

    pub fn check_stream(&self, name: &str) -> Result<()> {
        let lack = || format!("has no right on stream {}", printable(cut(name, MAX_QUOTED_STREAM_BYTES).as_bytes()));
        self.require(|token| token.streams.iter().any(|names| names.has_stream(name)), lack)
    }

    /// Checks the name of the stream that a list is narrowed to. An empty name passes, because the whole list then
    /// leaves out the streams that the caller may not see.
    pub fn check_stream_if_named(&self, name: &str) -> Result<()> {
        if name.is_empty() { Ok(()) } else { self.check_stream(name) }
    }

    pub fn check_table(&self, name: &str) -> Result<()> {
        let lack = || format!("has no right on table {}", printable(cut(name, MAX_QUOTED_TABLE_BYTES).as_bytes()));
        self.require(|token| token.tables.iter().any(|names| names.has_table(name)), lack)
    }

    /// Checks a table that the caller has reached through an alias. The error names only the alias, because a caller
    /// with no right on the table must not learn its name.
    pub fn check_table_of_alias(&self, alias: &str, table: &str) -> Result<()> {
        self.require(|_| self.check_table(table).is_ok(), || format!("has no right on a table of alias {alias}"))
    }

    /// Checks a write to the stream `letters`, which holds the dead letters of a group of the stream `source`. A
    /// redrive would run what is written there, so the caller needs a right on `source`.
    pub fn check_may_write_dead_letters(&self, letters: &str, source: &str) -> Result<()> {
        let lack = || format!("may not write to {letters}, whose dead letters are of a stream that it has no right on");
        self.require(|_| self.check_stream(source).is_ok(), lack)
    }

    /// Fails unless the caller is an admin, which it must be to change an existing group in a way that could lose
    /// records. `change` says what the group would do from then on, such as "go on past a loss".
    pub fn check_may_risk_records(&self, change: &str) -> Result<()> {
        let lack = || format!("lacks the role admin, which it needs to make an existing group {change}");
        self.require(|_| self.check_role(Role::Admin).is_ok(), lack)
    }

    /// Replaces a consumer's name with `(hidden)`, unless the caller has the right to read about that consumer.
    pub fn hide_name(&self, consumer: &mut Option<Consumer>) {
        let Some(consumer) = consumer else { return };
        let right = match consumer.kind() {
            ConsumerKind::Table => self.check_table(&consumer.name),
            // Such a consumer's name is that of the group's stream, a space, and that of the group.
            ConsumerKind::DeadLetters => self.check_stream(consumer.name.split(' ').next().unwrap_or_default()),
            _ => Ok(()),
        };
        if right.is_err() || self.check_role(Role::Read).is_err() {
            consumer.name = "(hidden)".into();
        }
    }

    /// Fails unless the caller has a right on every stream.
    pub fn check_all_streams(&self) -> Result<()> {
        self.require(|token| token.streams.iter().any(Names::is_all), || LIMITED_TO_SOME_NAMES.into())
    }

    /// Fails unless the caller has a right on every stream and every table.
    pub fn check_all_names(&self) -> Result<()> {
        self.check_all_streams()?;
        self.require(|token| token.tables.iter().any(Names::is_all), || LIMITED_TO_SOME_NAMES.into())
    }
}
