//! Volumes, and where containers mount them.

use std::collections::{BTreeMap, BTreeSet};

use super::syntax::{DESCENDING_PATH, DNS_LABEL, NO_PARENT_STEP, VOLUME_FILE};
use super::{downward, resources};
use crate::field::{Check, Field, unique};
use crate::problem::{nearest, quoted};

type Volumes<'a> = BTreeMap<&'a str, Field<'a>>;

/// How many volumes' names are compared with a misspelled one.
const MAX_SUGGESTIONS: usize = 64;

const HOST_PATH_TYPES: [&str; 8] =
    ["", "DirectoryOrCreate", "Directory", "FileOrCreate", "File", "Socket", "CharDevice", "BlockDevice"];

pub(super) fn by_name<'a>(spec: &Field<'a>) -> Volumes<'a> {
    spec.each("volumes").map(|volume| (volume.get("name").text(), volume)).collect()
}

pub(super) fn check(spec: &Field) {
    spec.get("volumes").unique_by("name");
    for volume in spec.each("volumes") {
        volume.required("name").must_be(&DNS_LABEL);
        let sources: Vec<_> = volume.entries().filter(|(key, _)| *key != "name").collect();
        if let [(first, _), (second, _), ..] = sources[..] {
            volume.fail(format!("has both {first} and {second}; keep one"));
        }
        sources.iter().for_each(|(kind, each)| source(kind, each));
    }
}

fn source(kind: &str, source: &Field) {
    for name in required_fields(kind) {
        source.required(name);
    }
    match kind {
        "emptyDir" if source.has("sizeLimit") => _ = resources::non_negative(&source.get("sizeLimit")),
        "hostPath" => {
            source.get("path").must_be(&NO_PARENT_STEP);
            source.get("type").one_of(&HOST_PATH_TYPES);
        }
        "configMap" | "secret" | "downwardAPI" => {
            mode(&source.get("defaultMode"));
            files(kind, source);
        }
        "projected" => projected(source),
        "nfs" if source.non_empty("path").is_some_and(|path| !path.text().starts_with('/')) => {
            source.get("path").fail("must be an absolute path");
        }
        _ => {}
    }
}

fn required_fields(kind: &str) -> &'static [&'static str] {
    match kind {
        "hostPath" => &["path"],
        "configMap" => &["name"],
        "secret" => &["secretName"],
        "persistentVolumeClaim" => &["claimName"],
        "ephemeral" => &["volumeClaimTemplate"],
        "csi" | "flexVolume" => &["driver"],
        "nfs" => &["server", "path"],
        "gitRepo" => &["repository"],
        "awsElasticBlockStore" | "cinder" | "portworxVolume" => &["volumeID"],
        "gcePersistentDisk" => &["pdName"],
        "azureDisk" => &["diskName", "diskURI"],
        "azureFile" => &["secretName", "shareName"],
        "cephfs" => &["monitors"],
        "rbd" => &["monitors", "image"],
        "glusterfs" => &["endpoints", "path"],
        "iscsi" => &["targetPortal", "iqn"],
        "photonPersistentDisk" => &["pdID"],
        "quobyte" => &["registry", "volume"],
        "scaleIO" => &["gateway", "system", "volumeName"],
        "storageos" => &["volumeName"],
        "vsphereVolume" => &["volumePath"],
        _ => &[],
    }
}

fn projected(volume: &Field) {
    mode(&volume.get("defaultMode"));
    for projection in volume.each("sources") {
        let kinds = projection.entries().count();
        projection.fail_if(kinds > 1, "may have only one kind of source; give each an item of its own");
        for (kind, source) in projection.entries() {
            files(kind, &source);
            if kind == "configMap" || kind == "secret" {
                source.required("name");
            } else if kind == "serviceAccountToken" {
                source.required("path").must_be(&VOLUME_FILE);
                source.get("expirationSeconds").within(600..=1 << 32);
            }
        }
    }
    let sources = volume.each("sources").flat_map(|projection| projection.entries());
    unique(sources.flat_map(|(_, source)| source.each("items")).filter_map(|file| file.non_empty("path")));
}

fn files(kind: &str, source: &Field) {
    for file in source.each("items") {
        file.required("path").must_be(&VOLUME_FILE);
        mode(&file.get("mode"));
        if kind == "downwardAPI" { downward::check_file(&file) } else { drop(file.required("key")) }
    }
}

fn mode(mode: &Field) {
    if let Some(bits) = mode.number().filter(|bits| !(0..=0o777).contains(bits)) {
        mode.fail(format!("{bits} is not a file mode from 0 to 0777; an octal number starts with 0, as in 0644"));
    }
}

pub(super) fn check_mounts(container: &Field, volumes: &Volumes) {
    let (mounts, devices) = (container.get("volumeMounts"), container.get("volumeDevices"));
    let mount_paths = mounts.items().filter_map(|mount| mount.required("mountPath"));
    unique(mount_paths.chain(devices.items().filter_map(|device| device.required("devicePath"))));
    for name in mounts.items().chain(devices.items()).filter_map(|each| each.required("name")) {
        if !volumes.contains_key(name.text()) {
            let guess = nearest(name.text(), volumes.keys().copied().take(MAX_SUGGESTIONS));
            let advice = guess.map_or("add it to volumes".to_owned(), |it| format!("did you mean {}?", quoted(it)));
            name.fail(format!("the pod has no volume {}; {advice}", quoted(name.text())));
        }
    }
    mounts.items().for_each(|each| mount(&each, container));
    devices.unique_by("name");
    let mounted: BTreeSet<_> = mounts.items().map(|mount| mount.get("name").text()).collect();
    for device in devices.items() {
        let name = device.get("name");
        let is_mounted = mounted.contains(name.text());
        name.fail_if(is_mounted, "is also in volumeMounts; a volume is mounted or a device, not both");
        device.get("devicePath").must_be(&NO_PARENT_STEP);
        let is_claim = |volume: &Field| volume.has("persistentVolumeClaim") || volume.has("ephemeral");
        name.fail_if(!volumes.get(name.text()).is_none_or(is_claim), "only a claim can be a block device");
    }
}

fn mount(mount: &Field, container: &Field) {
    mount.get("subPath").must_be(&DESCENDING_PATH);
    mount.get("subPathExpr").must_be(&DESCENDING_PATH);
    if mount.non_empty("subPath").is_some() {
        mount.forbid("subPathExpr", "together with subPath");
    }
    let propagation = mount.get("mountPropagation");
    propagation.one_of(&["None", "HostToContainer", "Bidirectional"]);
    let is_privileged = container.get("securityContext").get("privileged").is_true();
    let lacks_privilege = propagation.text() == "Bidirectional" && !is_privileged;
    propagation.fail_if(lacks_privilege, "may be Bidirectional only in a privileged container");
    let recursive = mount.get("recursiveReadOnly");
    recursive.one_of(&["Disabled", "IfPossible", "Enabled"]);
    let is_possible = mount.get("readOnly").is_true() && matches!(propagation.text(), "" | "None");
    let is_wanted = matches!(recursive.text(), "IfPossible" | "Enabled");
    recursive.fail_if(is_wanted && !is_possible, "needs readOnly: true, and no mountPropagation");
}
