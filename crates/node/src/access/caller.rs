use std::sync::Arc;

use weirgate_api::text::{cut, printable};
use weirgate_api::{Consumer, ConsumerKind, Error, Reason};
use weirgate_wording::Named;

use super::{Role, Token};
use crate::Result;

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
        let allows = |token: &Token| token.streams.iter().any(|prefix| name.starts_with(prefix));
        self.unless(allows, || format!("has no right on stream {}", printable(cut(name, 249).as_bytes())))
    }

    /// Letter case does not matter in a table's name.
    pub fn check_table(&self, name: &str) -> Result<()> {
        let begins = |prefix: &String| name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
        let lack = || format!("has no right on table {}", printable(cut(name, 100).as_bytes()));
        self.unless(|token| token.tables.iter().any(begins), lack)
    }

    pub fn hide_name(&self, consumer: &mut Option<Consumer>) {
        let is_hidden = |consumer: &&mut Consumer| {
            self.check_role(Role::Read).is_err()
                || consumer.kind() == ConsumerKind::Table && self.check_table(&consumer.name).is_err()
        };
        consumer.iter_mut().filter(is_hidden).for_each(|consumer| consumer.name = "(hidden)".into());
    }

    pub fn check_all_names(&self) -> Result<()> {
        let allows = |token: &Token| [&token.streams, &token.tables].iter().all(|all| all.iter().any(String::is_empty));
        self.unless(allows, || "is limited to some names, and this tells of all".into())
    }
}
