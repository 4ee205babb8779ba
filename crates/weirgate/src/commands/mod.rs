//! One module a command, each with its flags and its help.

pub mod consume;
pub mod cursor;
pub mod doctor;
pub mod group;
pub mod lag;
pub mod nodes;
pub mod produce;
mod reading;
pub mod serve;
pub mod sql;
pub mod stream;
pub mod table;
pub mod work;

/// `call!(client.groups().get_group(request))` makes the call, and again if it never reached the server.
macro_rules! call {
    ($client:ident.$service:ident().$method:ident($request:expr)) => {
        $client.call($request, |request| async move { $client.$service().$method(request).await }).await
    };
}
pub(crate) use call;
