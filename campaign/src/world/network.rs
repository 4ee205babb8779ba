//! Each host has a network namespace, and the campaign's own is the router between them.

use std::process::Command;

use anyhow::{Context, Result, ensure};

pub fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn ip(words: &str) -> Result<()> {
    run(Command::new("ip").args(words.split(' ')))
}

/// Only in namespaces of the campaign's own.
pub fn become_router() -> Result<()> {
    run(Command::new("mount").args(["-t", "tmpfs", "none", "/run"]))?;
    ip("link set lo up")?;
    Ok(std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?)
}

/// Gives its address.
pub fn add_host(name: &str, number: usize) -> Result<String> {
    let (router, address) = (format!("10.0.{number}.1"), format!("10.0.{number}.2"));
    ip(&format!("netns add {name}"))?;
    ip(&format!("link add name {name} type veth peer name wire netns {name}"))?;
    ip(&format!("address add {router}/24 dev {name}"))?;
    ip(&format!("link set {name} up"))?;
    for words in [
        "link set lo up",
        &format!("address add {address}/24 dev wire"),
        "link set wire up",
        &format!("route add default via {router}"),
    ] {
        ip(&format!("-netns {name} {words}"))?;
    }
    Ok(address)
}

/// The command keeps the process id.
pub fn on_host(name: &str) -> Command {
    let mut command = Command::new("nsenter");
    command.arg(format!("--net=/run/netns/{name}"));
    command
}

/// Packets that go this way vanish, with no word to either end.
pub fn cut(from: &str, to: &str) -> Result<()> {
    ip(&format!("rule add from {from} to {to} blackhole"))
}

pub fn mend_cuts() -> Result<()> {
    ip("rule flush")?;
    ip("rule add priority 32766 table main")
}
