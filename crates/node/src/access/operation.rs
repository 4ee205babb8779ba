//! The operations that a caller can ask for, and the right that each one needs. They are the same in every protocol.

use super::caller::Caller;
use super::tokens::Role;
use crate::error::Result;

/// This is what a caller must have to ask for an operation. It also needs a right on the names in its request.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// The operation reveals no data, so anyone may ask for it.
    Nothing,
    /// Any token will do, unless it is only for nodes.
    AnyClient,
    /// The caller needs this role, or one that includes it.
    Role(Role),
    /// The caller needs the role `read` on every stream and every table.
    Overview,
}

impl Need {
    /// Fails unless `caller` meets this need.
    pub fn check(self, caller: &Caller) -> Result<()> {
        match self {
            Self::Nothing => Ok(()),
            Self::AnyClient => caller.check_is_a_client(),
            Self::Role(role) => caller.check_role(role),
            Self::Overview => {
                caller.check_role(Role::Read)?;
                caller.check_all_names()
            }
        }
    }
}

const READ: Need = Need::Role(Role::Read);
const WRITE: Need = Need::Role(Role::Write);
const WORK: Need = Need::Role(Role::Work);
const ADMIN: Need = Need::Role(Role::Admin);

/// Defines [`Operation`] from a table, each row of which has a variant, its name and its [`Need`].
macro_rules! operations {
    ($($variant:ident = $name:literal needs $need:expr;)*) => {
        /// This is something that a caller can ask a node to do.
        #[derive(Clone, Copy, PartialEq)]
        pub enum Operation {
            $($variant,)*
        }

        impl Operation {
            /// Returns the operation's name in the logs and the metrics.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn need(self) -> Need {
                match self {
                    $(Self::$variant => $need,)*
                }
            }
        }
    };
}

operations! {
    ListStreams = "Streams/ListStreams" needs Need::AnyClient;
    GetStream = "Streams/GetStream" needs Need::AnyClient;
    Subscribe = "Streams/Subscribe" needs READ;
    GetLag = "Streams/GetLag" needs READ;
    Produce = "Streams/Produce" needs WRITE;
    CreateStream = "Streams/CreateStream" needs ADMIN;
    UpdateStream = "Streams/UpdateStream" needs ADMIN;
    GrowStream = "Streams/GrowStream" needs ADMIN;
    DeleteStream = "Streams/DeleteStream" needs ADMIN;
    TruncateStream = "Streams/TruncateStream" needs ADMIN;

    ListGroups = "Groups/ListGroups" needs READ;
    GetGroup = "Groups/GetGroup" needs READ;
    CreateGroup = "Groups/CreateGroup" needs WORK;
    Read = "Groups/Read" needs WORK;
    UpdateGroup = "Groups/UpdateGroup" needs ADMIN;
    PauseGroup = "Groups/PauseGroup" needs ADMIN;
    ResumeGroup = "Groups/ResumeGroup" needs ADMIN;
    DeleteGroup = "Groups/DeleteGroup" needs ADMIN;
    RetryRecords = "Groups/RetryRecords" needs ADMIN;
    SkipRecords = "Groups/SkipRecords" needs ADMIN;
    Redrive = "Groups/Redrive" needs ADMIN;
    SeekGroup = "Groups/SeekGroup" needs ADMIN;

    GetCursor = "Cursors/GetCursor" needs READ;
    ListCursors = "Cursors/ListCursors" needs READ;
    QueryEarliestCursor = "Cursors/QueryEarliestCursor" needs READ;
    SetCursor = "Cursors/SetCursor" needs WORK;
    SeekCursor = "Cursors/SeekCursor" needs WORK;
    DeleteCursor = "Cursors/DeleteCursor" needs WORK;
    TruncateFromEarliestCursor = "Cursors/TruncateFromEarliestCursor" needs ADMIN;

    ListTables = "Tables/ListTables" needs READ;
    GetTable = "Tables/GetTable" needs READ;
    ListSegments = "Tables/ListSegments" needs READ;
    ListReplicas = "Tables/ListReplicas" needs READ;
    ListAliases = "Tables/ListAliases" needs READ;
    ListRejects = "Tables/ListRejects" needs READ;
    Query = "Tables/Query" needs READ;
    Lookup = "Tables/Lookup" needs READ;
    CreateTable = "Tables/CreateTable" needs ADMIN;
    UpdateTable = "Tables/UpdateTable" needs ADMIN;
    DeleteTable = "Tables/DeleteTable" needs ADMIN;
    PauseTable = "Tables/PauseTable" needs ADMIN;
    ResumeTable = "Tables/ResumeTable" needs ADMIN;
    SealTable = "Tables/SealTable" needs ADMIN;
    SeekTable = "Tables/SeekTable" needs ADMIN;
    SetAlias = "Tables/SetAlias" needs ADMIN;
    DeleteAlias = "Tables/DeleteAlias" needs ADMIN;
    DismissRejects = "Tables/DismissRejects" needs ADMIN;
    DropDamagedSegments = "Tables/DropDamagedSegments" needs ADMIN;

    ListNodes = "Nodes/ListNodes" needs Need::AnyClient;

    PeerCall = "peers" needs Need::Role(Role::Node);
    Health = "health" needs Need::Nothing;
    Console = "console" needs Need::Nothing;
    Metrics = "metrics" needs Need::Overview;
    Reflection = "reflection" needs Need::AnyClient;
    Unknown = "other" needs ADMIN;
}
