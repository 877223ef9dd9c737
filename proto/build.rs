//! Generates the message types, and for each a table of its fields that `src/encoding` works from.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

use protox::prost_reflect::{Cardinality, FieldDescriptor, Kind, MessageDescriptor};

const FILES: [&str; 4] = ["scheduler.proto", "executor.proto", "master.proto", "agent.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).open_files(FILES)?;

    let mut config = prost_build::Config::new();
    config.btree_map(["."]);
    let mut tables = String::new();
    for message in compiler.descriptor_pool().all_messages() {
        if message.name().ends_with("Id") {
            // prost derives Eq and Hash itself, except on a recursive message.
            let more = if message.name() == "ContainerId" { "Eq, Hash" } else { "" };
            config
                .message_attribute(format!(".{}", message.full_name()), format!("#[derive(PartialOrd, Ord, {more})]"));
        }
        let fields: Vec<String> = message.fields().map(|field| describe(&field)).collect();
        assert!(fields.len() <= 64, "{}: src/encoding has a bit for each of 64 fields", message.full_name());
        writeln!(tables, "static {}: Schema = Schema(&[{}]);", table_name(&message), fields.join(", "))?;
        if !message.is_map_entry() {
            writeln!(tables, "message!({}, {});", rust_path(&message), table_name(&message))?;
        }
    }
    config.compile_fds(compiler.file_descriptor_set())?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("schemas.rs"), tables)?;
    Ok(())
}

fn describe(field: &FieldDescriptor) -> String {
    let kind = match field.kind() {
        Kind::Message(message) => format!("Message(&{})", table_name(&message)),
        Kind::Enum(values) => {
            let values: Vec<_> = values.values().map(|value| (value.name().to_owned(), value.number())).collect();
            format!("Enum(&{values:?})")
        }
        Kind::Bool => "Bool".to_owned(),
        Kind::Bytes => "Bytes".to_owned(),
        Kind::Double => "Double".to_owned(),
        Kind::Int32 | Kind::Int64 => "Signed".to_owned(),
        Kind::Uint32 | Kind::Uint64 => "Unsigned".to_owned(),
        Kind::String => "String".to_owned(),
        other => panic!("{}: src/encoding has no rule for {other:?}", field.full_name()),
    };
    let label = match field.cardinality() {
        _ if field.is_map() => "Map",
        Cardinality::Optional => "Optional",
        Cardinality::Required => "Required",
        Cardinality::Repeated => "Repeated",
    };
    let (name, number) = (field.name(), field.number());
    // Mesos's JSON does not show the default of a deprecated field, and both `role`s that have one are deprecated.
    let default = field.field_descriptor_proto().default_value.as_ref().filter(|_| name != "role");
    format!(
        "Field {{ name: {name:?}, number: {number}, label: Label::{label}, kind: FieldKind::{kind}, default: {default:?} }}"
    )
}

fn table_name(message: &MessageDescriptor) -> String {
    message.full_name().replace('.', "__").to_uppercase()
}

/// `mesos.v1.Offer.Operation` is `crate::v1::offer::Operation`.
fn rust_path(message: &MessageDescriptor) -> String {
    let mut path = "crate::".to_owned();
    let parts: Vec<&str> = message.full_name().split('.').collect();
    for module in &parts[1..parts.len() - 1] {
        for (index, letter) in module.char_indices() {
            if index > 0 && letter.is_ascii_uppercase() {
                path.push('_');
            }
            path.push(letter.to_ascii_lowercase());
        }
        path += "::";
    }
    path + message.name()
}
