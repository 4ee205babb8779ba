//! Compiles the .proto files. The messages that they import are taken from `weirgate-api`, and not generated again.

use std::path::PathBuf;

use prost::Message;

const PUBLIC_PACKAGE: &str = "weirgate.v1";
const PUBLIC_PROTOS: &str = "../api/proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-changed={PUBLIC_PROTOS}");
    let descriptors =
        protox::compile(["weirgate/v1/peers.proto", "weirgate/v1/replicas.proto"], ["proto", PUBLIC_PROTOS])?;
    let folder = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(folder.join("descriptors.bin"), descriptors.encode_to_vec())?;

    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    // Naming the public package as a whole would take in this one too, which lies inside it.
    for file in descriptors.file.iter().filter(|file| file.package() == PUBLIC_PACKAGE) {
        let message_names = file.message_type.iter().map(|message| message.name());
        let enum_names = file.enum_type.iter().map(|enumeration| enumeration.name());
        for name in message_names.chain(enum_names) {
            messages.extern_path(format!(".{PUBLIC_PACKAGE}.{name}"), format!("::weirgate_api::{name}"));
        }
    }
    let services = tonic_prost_build::configure().bytes(".").codec_path("::weirgate_api::Bounded");
    services.compile_fds_with_config(descriptors, messages)?;
    Ok(())
}
