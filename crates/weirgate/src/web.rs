//! Serves the web console, whose files are embedded in the binary. The files hold no data, so they need no token.

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;

/// Holds the name and the content of each file of `console/static`. `build.rs` writes this list.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/console.rs"));
/// With this policy, even a bug in the page cannot run a record as a script, or send a record to another site.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// Returns the console's routes: its page at `/`, and its other files under `/console/`.
pub fn routes() -> Router {
    let mut routes = Router::new().route("/console", get(Redirect::temporary("./")));
    for &(name, content) in FILES {
        let headers = [
            ("content-type", content_type(name)),
            ("content-security-policy", CONTENT_SECURITY_POLICY),
            ("x-content-type-options", "nosniff"),
            ("referrer-policy", "same-origin"),
            ("cache-control", "no-cache"),
        ];
        let path = if name == "index.html" { "/".to_owned() } else { format!("/console/{name}") };
        routes = routes.route(&path, get((headers, content)));
    }
    routes
}

fn content_type(file_name: &str) -> &'static str {
    match file_name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        // The only other files that `build.rs` lists are SVG.
        _ => "image/svg+xml",
    }
}
