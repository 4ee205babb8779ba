//! Has one module for each command, with that command's flags, help text and code.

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

/// Makes a gRPC call, written as `call!(client.groups().get_group(request))`, and awaits its response.
///
/// The call is retried only if it is known not to have been carried out. `client` must be a variable of type `&Client`.
macro_rules! call {
    ($client:ident.$service:ident().$method:ident($request:expr)) => {
        $client.call($request, |request| async move { $client.$service().$method(request).await }).await
    };
}
pub(crate) use call;
