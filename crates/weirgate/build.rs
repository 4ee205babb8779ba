//! Lists the console's files, for `web.rs` to build in, and makes use of what this glibc has.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// Of the machine that builds, and only if the program is for that machine.
fn glibc_version() -> Option<Vec<u32>> {
    env::var("TARGET")
        .ok()
        .filter(|target| target.ends_with("linux-gnu") && env::var("HOST").as_ref() == Ok(target))?;
    let said = String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout).ok()?;
    said.trim().strip_prefix("glibc ")?.split('.').map(|part| part.parse().ok()).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Unpacked, its relocations are 7 MiB that every start must read, and that then stay in its memory.
    if glibc_version() >= Some(vec![2, 36]) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    println!("cargo::rustc-check-cfg=cfg(has_clockwait)");
    if glibc_version() >= Some(vec![2, 30]) {
        println!("cargo::rustc-cfg=has_clockwait");
    }
    let (folder, mut rows) = ("../../console/static", Vec::new());
    println!("cargo::rerun-if-changed={folder}");
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if [".html", ".js", ".css", ".svg"].iter().any(|ending| name.ends_with(ending)) {
            rows.push(format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/{folder}/{name}")))"#));
        }
    }
    rows.sort();
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("console.rs"), format!("&[{}]", rows.join(",\n")))?)
}
