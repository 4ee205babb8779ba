//! Serves the console, whose files are built in. They hold no data, so they need no token.

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;

/// Each file of `console/static`, by name.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/console.rs"));
/// So that even a slip in the page could not run a record as a script, or send one elsewhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn routes() -> Router {
    let add = |routes: Router, (name, text): &(&str, &'static str)| {
        let kind = match name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "image/svg+xml",
        };
        let headers = [
            ("content-type", kind),
            ("content-security-policy", POLICY),
            ("x-content-type-options", "nosniff"),
            ("referrer-policy", "same-origin"),
            ("cache-control", "no-cache"),
        ];
        let path = if *name == "index.html" { "/".into() } else { format!("/console/{name}") };
        routes.route(&path, get((headers, *text)))
    };
    FILES.iter().fold(Router::new().route("/console", get(Redirect::temporary("./"))), add)
}
