//! Tokens, TLS, and other sites' pages.

mod browsers;
mod roles;
mod tls;

use serde_json::{Value, json};

use crate::harness::*;

const ROLES: [&str; 5] = ["read", "write", "work", "admin", "node"];
/// Every secret begins so, and no output may have it.
const SECRET: &str = "not-for-any-log-";

fn secret(name: &str) -> String {
    format!("{SECRET}{name}")
}

fn token(name: &str, roles: &str, more: &str) -> String {
    format!(
        "[[token]]\nname = '{name}'\nsecret = '{}'\nroles = {:?}\n{more}\n",
        secret(name),
        Vec::from_iter(roles.split(' '))
    )
}

/// It has a token for each role, by that name, and `more`. It has not started.
fn site_with_tokens(more: &str) -> Site {
    let mut site = if is_on_kafka() { Site::beside(Kafka::shared()) } else { Site::without_server() };
    site.write("tokens.toml", ROLES.map(|role| token(role, role, "")).concat() + more);
    site.flags +=
        if is_on_kafka() { " --tokens tokens.toml --manage-topics --store store" } else { " --tokens tokens.toml" };
    site
}

impl Site {
    fn run_as(&self, name: &str, line: &str) -> Output {
        let output = Process::start(self.bare_command(line).env("WEIRGATE_TOKEN", secret(name))).wait();
        assert!(!format!("{output:?}").contains(SECRET), "{output:?}");
        output
    }

    fn http_as(&self, name: &str, method_and_path: &str, body: &str) -> (u16, String) {
        let header = format!("Authorization: Bearer {}", secret(name));
        let answer = http_with(self.address.as_ref().unwrap(), method_and_path, &[&header], body);
        assert!(!answer.1.contains(SECRET), "{answer:?}");
        answer
    }

    /// A stream, with a group `g` and an upsert table of the same name.
    fn furnish(&self, name: &str) {
        self.write("rows.jsonl", "{\"id\":1}\n");
        for line in [
            "stream create N",
            "produce N rows.jsonl --key k",
            "group create N g",
            "table create N --stream N --upsert",
        ] {
            self.run_as("admin", &line.replace('N', name)).ok();
        }
    }
}

#[test]
fn a_mistake_in_the_tokens_is_named_and_no_secret_is_quoted() {
    let (site, good) = (Site::without_server(), token("app", "read", ""));
    for (file, expected) in [
        (good.replace("roles", "role"), "line 4: [[token]] has no key `role`; did you mean `roles`?"),
        (good.replace("read", "reader"), "give one of read, write, work, admin, node"),
        (good.replace("secret =", "sha256 ="), "64 hex digits"),
        (good.replace(&secret("app"), "short"), "from 16 to 512 characters"),
        (good.replace(&secret("app"), &secret("a b")), "has a space"),
        (good.replace("secret =", "# "), "either a `secret` or its `sha256`"),
        (good.replace("name =", "# "), "needs a `name`"),
        (good.replace("secret = ", "secret "), "this is not TOML"),
        (format!("{good}{} = 'read'", secret("app")), "has no such key"),
        (format!("{good}streams = ['or*ders']"), "with * after them"),
        (token("app", "node", "streams = []"), "cannot be limited"),
        (good.repeat(2), "token app has the same secret"),
        (format!("{} = 'read'", secret("app")), "under a heading [[token]]"),
        (secret("app"), "this is not TOML"),
        (String::new(), "has no [[token]]"),
    ] {
        site.write("tokens.toml", &file);
        let output = site.run("serve --tokens tokens.toml").exits(2, expected);
        assert!(!output.stderr.contains(SECRET), "{output:?}");
    }
    for flag in ["--tokens", "--tls-key"] {
        assert!(
            !site.run(&format!("serve {flag} {}", secret("app"))).exits(2, "give its path").stderr.contains(SECRET)
        );
    }
    assert!(!site.run_as("app", "lag --help").ok().stdout.contains(SECRET));
}

#[test]
fn tokens_are_replaced_at_sighup_and_may_be_given_as_digests() {
    let site = site_with_tokens("").serving();
    let reload = |file: &str, saying: &str| {
        site.write("tokens.toml", file);
        site.server().signal(rustix::process::Signal::HUP);
        wait_until("it to read the file", || site.server().stderr().contains(saying));
    };
    reload("[[token]]", "The earlier tokens");
    site.run_as("read", "stream list").ok();
    let digest = "f6d2dee96e3e602ed81ebed87aaf3f8b4a6de02b298b0f602746fe592150d6fc";
    reload(
        &format!("{}[[token]]\nname = 'new'\nsha256 = '{digest}'\nroles = ['read']", token("node", "node", "")),
        "again",
    );
    site.run_as("read", "stream list").exits(1, "does not know that token");
    site.run_as("new", "stream list").ok();
    site.run(&format!("stream list --token {digest}")).exits(1, "does not know that token");
    site.run("stream list").exits(1, "WEIRGATE_TOKEN");
    assert!(!site.server().stderr().contains(SECRET));
}
