//! Explains why one of a registry's URLs gave no usable answer, and what the user should do.

use std::error::Error;
use std::fmt;

use reqwest::StatusCode;

/// This is a failure that says nothing of whether a schema exists. Its text follows the URL in a message.
pub enum Failure {
    Transport(reqwest::Error),
    Status(StatusCode),
    /// The status meant success, but the body is not what a registry sends.
    NotARegistry,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport(error) if error.is_timeout() => {
                f.write_str("did not answer in time; check that it is running and can be reached")
            }
            Self::Transport(error) => {
                let cause = root_cause(error);
                write!(f, "cannot be reached ({cause}); {}", advice_for_cause(&cause))
            }
            Self::Status(status) => write!(f, "answered {status}; {}", advice_for_status(*status)),
            Self::NotARegistry => {
                f.write_str("did not answer with a registry's JSON; check the URL's path, and any proxy before it")
            }
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::Transport(error.without_url())
    }
}

fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// Chooses advice by the text of the cause, because the errors of TLS arrive wrapped in several layers of others.
fn advice_for_cause(cause: &str) -> &'static str {
    if cause.contains("not valid for name") {
        "use a host name that its certificate has"
    } else if cause.contains("invalid peer certificate") {
        "check its certificate, and name its authority with schema.registry.ssl.ca.location"
    } else if cause.contains("fatal alert") {
        "if it needs a client certificate, check schema.registry.ssl.keystore.location"
    } else {
        "check that it is running, and the URL's scheme, host and port"
    }
}

fn advice_for_status(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED => "check the login, in basic.auth.user.info, bearer.auth.token or the URL",
        StatusCode::FORBIDDEN => "give this login the right to read schemas and subjects",
        StatusCode::NOT_FOUND => "check the URL's path, which for Apicurio is such as /apis/ccompat/v6",
        StatusCode::TOO_MANY_REQUESTS => "wait, or raise its limit on requests",
        _ if status.is_redirection() => "give the URL that it redirects to, since a login is not sent elsewhere",
        _ if status.is_server_error() => "check its health and its log",
        _ => "check the URL, and any proxy before it",
    }
}
