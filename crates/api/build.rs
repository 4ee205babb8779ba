//! Compiles the .proto files with protox, so that a build needs no protoc.

use std::path::PathBuf;

use prost::Message;

/// These also go between nodes, inside questions and their answers.
const ALSO_JSON: [&str; 8] =
    ["Consumer", "Cursor", "GroupPartition", "KeyStatus", "Pace", "Progress", "Seek", "Truncation"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["streams", "groups", "cursors", "nodes", "tables", "peers", "replicas"]
        .map(|name| format!("weirgate/v1/{name}.proto"));
    let public = protox::compile(&files[..5], ["proto"])?;
    let (all, folder) = (protox::compile(files, ["proto"])?, PathBuf::from(std::env::var("OUT_DIR")?));
    std::fs::write(folder.join("descriptors.bin"), public.encode_to_vec())?;
    std::fs::write(folder.join("all-descriptors.bin"), all.encode_to_vec())?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    for name in ALSO_JSON {
        messages.message_attribute(
            format!(".weirgate.v1.{name}"),
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
        );
    }
    let services = tonic_prost_build::configure().bytes(".").codec_path("crate::codec::Bounded");
    services.compile_fds_with_config(all, messages)?;
    Ok(())
}
