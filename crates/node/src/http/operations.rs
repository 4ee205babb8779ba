//! Says which operation an HTTP request asks for, by its path. The guard needs that before the body has been read.

use crate::access::Operation;

/// Returns the operation at `path`. Any path that it does not know is [`Operation::Unknown`], which needs the role
/// `admin`.
pub fn operation_of(path: &str) -> Operation {
    if path.starts_with("/weirgate.v1.peers.") {
        return Operation::PeerCall;
    }
    if let Some(call) = path.strip_prefix("/weirgate.v1.") {
        // Only the API's own calls have names of the form SERVICE/METHOD. Without this check, a path could pass for
        // another operation, such as `health`, which needs no token.
        if !call.contains('/') {
            return Operation::Unknown;
        }
        return Operation::from_name(call).unwrap_or(Operation::Unknown);
    }
    let mut parts = path.split('/').skip(1);
    let first_parts: [Option<&str>; 4] = std::array::from_fn(|_| parts.next());
    match first_parts {
        [Some("healthz" | "readyz"), None, ..] | [Some("grpc.health.v1.Health"), ..] => Operation::Health,
        [Some("" | "favicon.ico"), None, ..] | [Some("console"), ..] => Operation::Console,
        [Some("metrics" | "status"), None, ..] => Operation::Metrics,
        [Some("v1"), Some("sql"), None, _] => Operation::Query,
        [Some("v1"), Some("tables"), _, Some("rows")] => Operation::Lookup,
        [Some("v1"), Some("streams"), _, Some("records")] => Operation::Produce,
        [Some("v1"), Some("streams"), _, Some("groups")] => Operation::GetGroup,
        [Some(service), ..] if service.starts_with("grpc.reflection.") => Operation::Reflection,
        _ => Operation::Unknown,
    }
}
