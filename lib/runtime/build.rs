//! Builds the pause program and the gRPC clients, with no tool but rustc.

use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    pause()?;
    println!("cargo::rerun-if-changed=proto");
    let files = ["cri.proto", "content.proto", "events.proto", "images.proto", "introspection.proto", "leases.proto"];
    let descriptors = protox::compile(files, ["proto"])?;
    tonic_prost_build::configure().build_server(false).btree_map(".").compile_fds(descriptors)?;
    Ok(())
}

fn pause() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=pause/main.rs");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["pause/main.rs", "--edition=2024", "--crate-name=pause", "--target", &env::var("TARGET")?]);
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Crelocation-model=static"]);
    rustc.args(["-Clink-arg=-nostdlib", "-Clink-arg=-static"]);
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        let mut flag = OsString::from("-Clinker=");
        flag.push(linker);
        rustc.arg(flag);
    }
    let status = rustc.arg("-o").arg(PathBuf::from(env::var("OUT_DIR")?).join("pause")).status()?;
    if !status.success() {
        return Err(format!("cannot build the pause program: rustc ended with {status}").into());
    }
    Ok(())
}
