//! The role that each call needs. One that is not listed needs `admin`.

use super::{Caller, Role};
use crate::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// It gives no data.
    Nothing,
    /// Any client's token.
    Token,
    Role(Role),
    /// `read`, on every name.
    Overview,
}

const READ: Need = Need::Role(Role::Read);
const WRITE: Need = Need::Role(Role::Write);
const WORK: Need = Need::Role(Role::Work);
const ADMIN: Need = Need::Role(Role::Admin);

/// Also gives the call's label in the metrics, of which there are few whatever is asked for.
pub fn of(path: &str) -> (&'static str, Need) {
    macro_rules! calls {
        ($call:expr; $($need:expr => $($name:literal)*;)*) => {
            match $call { $($($name => ($name, $need),)*)* _ => ("other", ADMIN) }
        };
    }
    if path.starts_with("/weirgate.v1.peers.") {
        return ("peers", Need::Role(Role::Node));
    } else if let Some(call) = path.strip_prefix("/weirgate.v1.") {
        return calls! { call;
            Need::Token => "Streams/ListStreams" "Streams/GetStream" "Nodes/ListNodes";
            READ => "Streams/Subscribe" "Streams/GetLag" "Groups/ListGroups" "Groups/GetGroup" "Cursors/GetCursor"
                "Cursors/ListCursors" "Cursors/QueryEarliestCursor" "Tables/ListTables" "Tables/GetTable"
                "Tables/ListSegments" "Tables/ListReplicas" "Tables/ListAliases" "Tables/ListRejects" "Tables/Query"
                "Tables/Lookup";
            WRITE => "Streams/Produce";
            WORK => "Groups/CreateGroup" "Groups/Read" "Cursors/SetCursor" "Cursors/SeekCursor" "Cursors/DeleteCursor";
            ADMIN => "Streams/CreateStream" "Streams/UpdateStream" "Streams/GrowStream" "Streams/DeleteStream"
                "Streams/TruncateStream" "Groups/UpdateGroup" "Groups/PauseGroup" "Groups/ResumeGroup"
                "Groups/DeleteGroup" "Groups/RetryRecords" "Groups/SkipRecords" "Groups/Redrive" "Groups/SeekGroup"
                "Cursors/TruncateFromEarliestCursor" "Tables/CreateTable" "Tables/UpdateTable" "Tables/DeleteTable"
                "Tables/PauseTable" "Tables/ResumeTable" "Tables/SealTable" "Tables/SeekTable" "Tables/SetAlias"
                "Tables/DeleteAlias" "Tables/DismissRejects" "Tables/DropDamagedSegments";
        };
    }
    let mut parts = path.split('/').skip(1);
    match [(); 4].map(|()| parts.next()) {
        [Some("healthz" | "readyz"), None, ..] | [Some("grpc.health.v1.Health"), ..] => ("health", Need::Nothing),
        [Some("" | "favicon.ico"), None, ..] | [Some("console"), ..] => ("console", Need::Nothing),
        [Some("metrics" | "status"), None, ..] => ("metrics", Need::Overview),
        [Some("v1"), Some("sql"), None, _] => ("Tables/Query", READ),
        [Some("v1"), Some("tables"), _, Some("rows")] => ("Tables/Lookup", READ),
        [Some("v1"), Some("streams"), _, Some("records")] => ("Streams/Produce", WRITE),
        [Some("v1"), Some("streams"), _, Some("groups")] => ("Groups/GetGroup", READ),
        [Some(service), ..] if service.starts_with("grpc.reflection.") => ("reflection", Need::Token),
        _ => ("other", ADMIN),
    }
}

impl Need {
    pub fn check(self, caller: &Caller) -> Result<()> {
        match self {
            Self::Nothing => Ok(()),
            Self::Token => caller.check_is_a_client(),
            Self::Role(role) => caller.check_role(role),
            Self::Overview => caller.check_role(Role::Read).and_then(|()| caller.check_all_names()),
        }
    }
}
