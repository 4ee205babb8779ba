//! Builds and cuts the network between the hosts.
//!
//! Each host has a network namespace, and the campaign's own namespace is the router between them.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs a command to its end. If it fails, the error includes what it printed to its standard error.
pub fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Runs `ip` with these arguments, which are split at spaces.
fn ip(arguments: &str) -> Result<()> {
    run(Command::new("ip").args(arguments.split(' ')))
}

/// Makes this network namespace forward packets, and mounts an empty `/run` for the hosts' namespaces and the disks.
///
/// Call it only inside the campaign's own namespaces, where it cannot affect the real machine.
pub fn become_router() -> Result<()> {
    run(Command::new("mount").args(["-t", "tmpfs", "none", "/run"]))?;
    ip("link set lo up")?;
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    Ok(())
}

/// Creates a host's network namespace, and links it to the router on `10.0.{subnet}.0/24`. Returns the host's address.
pub fn add_host(name: &str, subnet: usize) -> Result<String> {
    let router = format!("10.0.{subnet}.1");
    let address = format!("10.0.{subnet}.2");
    ip(&format!("netns add {name}"))?;
    ip(&format!("link add name {name} type veth peer name wire netns {name}"))?;
    ip(&format!("address add {router}/24 dev {name}"))?;
    ip(&format!("link set {name} up"))?;
    for arguments in [
        "link set lo up",
        &format!("address add {address}/24 dev wire"),
        "link set wire up",
        &format!("route add default via {router}"),
    ] {
        ip(&format!("-netns {name} {arguments}"))?;
    }
    Ok(address)
}

/// Returns a command that runs its arguments in the host's network namespace.
///
/// `nsenter` replaces itself with the program, so a signal to the command's process id reaches the program.
pub fn command_on_host(name: &str) -> Command {
    let mut command = Command::new("nsenter");
    command.arg(format!("--net=/run/netns/{name}"));
    command
}

/// Drops all packets from one address to the other, without telling either end. The other direction still works.
pub fn cut(from: &str, to: &str) -> Result<()> {
    ip(&format!("rule add from {from} to {to} blackhole"))
}

/// Removes every cut. The flush also removes the default routing rule, so that is added again.
pub fn remove_cuts() -> Result<()> {
    ip("rule flush")?;
    ip("rule add priority 32766 table main")
}
