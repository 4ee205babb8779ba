//! Compiles the .proto files with protox, so that a build needs no protoc.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["streams", "groups", "cursors"].map(|name| format!("weirgate/v1/{name}.proto"));
    let descriptors = protox::compile(files, ["proto"])?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    let services = tonic_prost_build::configure().bytes(".").codec_path("crate::codec::Bounded");
    services.compile_fds_with_config(descriptors, messages)?;
    Ok(())
}
