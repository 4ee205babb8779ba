//! Compiles the .proto files of the calls between nodes. The public messages that those files import are taken from
//! `weirgate-api`, and are not generated again.

use std::path::PathBuf;

use prost::Message;

const PUBLIC_PACKAGE: &str = "weirgate.v1";
const PUBLIC_PROTOS: &str = "../api/proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-changed={PUBLIC_PROTOS}");
    let descriptors =
        protox::compile(["weirgate/v1/peers.proto", "weirgate/v1/replicas.proto"], ["proto", PUBLIC_PROTOS])?;
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out_dir.join("descriptors.bin"), descriptors.encode_to_vec())?;

    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    // Each public type is mapped by its own name. Mapping the package `weirgate.v1` as a whole would also map
    // `weirgate.v1.peers`, which lies inside it, and then none of this crate's messages would be generated.
    for file in descriptors.file.iter().filter(|file| file.package() == PUBLIC_PACKAGE) {
        let message_names = file.message_type.iter().map(|message| message.name());
        let enum_names = file.enum_type.iter().map(|enumeration| enumeration.name());
        for name in message_names.chain(enum_names) {
            config.extern_path(format!(".{PUBLIC_PACKAGE}.{name}"), format!("::weirgate_api::{name}"));
        }
    }
    let services = tonic_prost_build::configure().bytes(".").codec_path("crate::PeerCodec");
    services.compile_fds_with_config(descriptors, config)?;
    Ok(())
}
