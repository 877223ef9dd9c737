//! Whole specs, for the fields whose effect depends on what the runtime can do.

use mesolet_runtime::{HandlerFeatures, RuntimeFeatures, SeLinuxOptions};

use super::*;
use crate::pod_dirs;
use crate::testing::Fixture;

const CLASS: &str = "---\n{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: vm}, handler: kata}";
const CAPABLE: HandlerFeatures = HandlerFeatures { recursive_read_only_mounts: true, user_namespaces: true };

/// A pod on a runtime where only `capable` has every feature.
fn fixture(pod: &str, container: &str, capable: &str) -> Fixture {
    let volumes = "volumes: [{name: a, emptyDir: {}}, {name: b, emptyDir: {}}, {name: host, hostPath: {path: /tmp}}]";
    let spec = format!("{{containers: [{{name: m, image: i, {container}}}], {volumes}, {pod}}}");
    let mut fixture =
        Fixture::new(&format!("metadata: {{name: p, annotations: {{a: b}}}}\nspec: {spec}\n{CLASS}"), &[]);
    fixture.runtime = RuntimeFeatures { handlers: [(capable.to_owned(), CAPABLE)].into(), ..<_>::default() }.into();
    pod_dirs::create(&fixture.node, fixture.bundle.uid()).unwrap();
    fixture
}

async fn container_of(fixture: &Fixture) -> Result<ContainerSpec, String> {
    let context = fixture.context();
    let volumes = crate::volumes::set_up(&context, &<_>::default()).await.0.unwrap();
    container(&context, &context.pod.containers()[0], 0, &Image::default(), &volumes).await.map_err(|it| it.to_string())
}

#[tokio::test]
async fn a_sandbox_has_its_classes_handler_and_its_pods_annotations_and_user() {
    let fixture = fixture("runtimeClassName: vm, securityContext: {runAsUser: 7}", "", "");
    let spec = sandbox(&fixture.context()).await.unwrap();
    assert_eq!((spec.runtime_handler.as_str(), spec.annotations["a"].as_str(), spec.user), ("kata", "b", Some(7)));
}

#[tokio::test]
async fn containers_keep_the_handler_of_their_sandbox_and_a_new_sandbox_reads_the_class_again() {
    let fixture = fixture("runtimeClassName: vm", "", "");
    let (context, path) = (fixture.context(), fixture.node.pod_dir(fixture.bundle.uid()).join("runtime-class.json"));
    std::fs::write(path, r#"{"version":1,"handler":"earlier"}"#).unwrap();
    assert_eq!(sandbox(&context).await.unwrap().runtime_handler, "earlier");
    resolve_runtime_class(&context).await.unwrap();
    assert_eq!(sandbox(&context).await.unwrap().runtime_handler, "kata");
}

#[tokio::test]
async fn a_user_namespace_needs_a_handler_that_has_them() {
    let range = async |pod, capable| {
        let spec = sandbox(&fixture(pod, "", capable).context()).await;
        spec.map(|spec| spec.user_namespace.map(|range| range.length)).map_err(|error| error.to_string())
    };
    let refusal =
        |subject| Err(format!("can't set `spec.hostUsers: false`, {subject} does not support user namespaces"));
    assert_eq!(range("hostUsers: false", "").await, Ok(Some(65_536)));
    assert_eq!(range("hostUsers: true", "").await, Ok(None));
    assert_eq!(range("hostUsers: false", "kata").await, refusal("runtime"));
    assert_eq!(range("hostUsers: false, runtimeClassName: vm", "").await, refusal("RuntimeClass handler \"kata\""));
}

#[tokio::test]
async fn an_unmasked_proc_has_no_masked_or_read_only_paths() {
    let unmasked = fixture("hostUsers: false", "securityContext: {procMount: Unmasked}", "");
    let security = container_of(&unmasked).await.unwrap().security;
    assert!(security.masked_paths.is_empty() && security.read_only_paths.is_empty());
    assert!(!container_of(&fixture("hostUsers: false", "", "")).await.unwrap().security.masked_paths.is_empty());
}

#[tokio::test]
async fn a_mount_is_recursively_read_only_if_the_handler_can_and_only_enabled_insists() {
    let recursive = async |mode, capable| {
        let mounts = format!("volumeMounts: [{{name: a, mountPath: /a, readOnly: true, recursiveReadOnly: {mode}}}]");
        Ok::<_, String>(container_of(&fixture("", &mounts, capable)).await?.mounts[0].recursive_read_only)
    };
    assert_eq!([recursive("IfPossible", "").await, recursive("Enabled", "").await], [Ok(true), Ok(true)]);
    assert_eq!([recursive("IfPossible", "kata").await, recursive("Disabled", "").await], [Ok(false), Ok(false)]);
    assert!(recursive("Enabled", "kata").await.unwrap_err().ends_with("not supported by the runtime"));
}

#[tokio::test]
async fn of_two_spellings_of_a_mount_path_the_later_wins() {
    let mounts = "volumeMounts: [{name: a, mountPath: /data}, {name: b, mountPath: data//}]";
    let mut mounts = container_of(&fixture("", mounts, "")).await.unwrap().mounts;
    mounts.retain(|mount| mount.container_path == "/data");
    assert!(matches!(&mounts[..], [only] if only.host_path.ends_with("b")), "{mounts:?}");
}

#[tokio::test]
async fn a_containers_selinux_options_replace_the_pods_and_a_host_path_is_never_relabelled() {
    let own = "securityContext: {seLinuxOptions: {type: spc_t}},
               volumeMounts: [{name: a, mountPath: /a}, {name: host, mountPath: /host}]";
    let spec = container_of(&fixture("securityContext: {seLinuxOptions: {level: 's0:c1'}}", own, "")).await.unwrap();
    assert_eq!(spec.security.selinux, Some(SeLinuxOptions { r#type: "spc_t".into(), ..<_>::default() }));
    let relabelled = spec.mounts.iter().filter(|mount| mount.selinux_relabel).map(|mount| &mount.container_path);
    assert_eq!(Vec::from_iter(relabelled), ["/a", "/dev/termination-log"]);
}

#[tokio::test]
async fn no_container_starts_with_strict_groups_on_a_runtime_that_would_ignore_them() {
    let mut fixture = fixture("securityContext: {supplementalGroupsPolicy: Strict}", "", "");
    assert!(container_of(&fixture).await.unwrap_err().contains("Strict is not supported"));
    fixture.runtime = RuntimeFeatures { supplemental_groups_policy: true, ..<_>::default() }.into();
    assert!(container_of(&fixture).await.unwrap().security.strict_groups);
}
